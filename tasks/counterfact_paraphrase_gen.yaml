task: counterfact_paraphrase_gen
class: !function lm_eval_kecal.harness.gen_task.GenFactTask
dataset_path: counterfact
doc_to_text: paraphrase
metadata:
  version: 1.0
