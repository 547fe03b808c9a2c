# Every editor with its defaults, one fact at a time.
#   kecal study harness_configs/study_editors.yaml -o results/editors
tasks:
  - counterfact
  - counterfact_original_gen
  - counterfact_portability
  - counterfact_locality
models: [openai-community/gpt2]
editors: [none, rome, memit, mend, instructedit, ike, serac, ft, kn, calinet]
limit: 200
