"""Which of EasyEdit's methods run here, and why the others do not."""

from typing import NamedTuple

from lm_eval_kecal.errors import InputError, unknown


class Method(NamedTuple):
    # Within easyeditor.models.
    package: str
    function: str
    hparams_class: str
    # As EasyEdit's BaseEditor sets it.
    padding_side: str = "right"
    # The others read the first request and drop the rest without a word.
    takes_many: bool = True
    # It puts a space before the answer only if the model's path says "gpt".
    needs_space: bool = False


# By alg_name.
METHODS = {
    "ROME": Method("rome", "apply_rome_to_model", "ROMEHyperParams", takes_many=False),
    "R-ROME": Method("r_rome", "apply_r_rome_to_model", "R_ROMEHyperParams", takes_many=False),
    "MEMIT": Method("memit", "apply_memit_to_model", "MEMITHyperParams"),
    "MEMIT-FE": Method("memit_FE", "apply_memit_FE_to_model", "MEMITFEHyperParams", "left"),
    "PMET": Method("pmet", "apply_pmet_to_model", "PMETHyperParams", "left", needs_space=True),
    "EMMET": Method("emmet", "apply_emmet_to_model", "EMMETHyperParams"),
    "EAMET": Method("eamet", "apply_eamet_to_model", "EAMETHyperParams"),
    "CORE": Method("core", "apply_core_to_model", "COREHyperParams"),
    "AlphaEdit": Method("alphaedit", "apply_AlphaEdit_to_model", "AlphaEditHyperParams"),
    "SPHERE": Method("SPHERE", "apply_SPHERE_to_model", "SPHEREHyperParams"),
    "FT": Method("ft", "apply_ft_to_model", "FTHyperParams", "left"),
    "KN": Method("kn", "apply_kn_to_model", "KNHyperParams", "left", takes_many=False),
    "LoRA": Method("lora", "apply_lora_to_model", "LoRAHyperParams", "left"),
}
REFUSED = {
    ("IKE", "SERAC", "FT-Api", "DeepEdit-Api"): "does not edit the model's weights",
    ("GRACE", "WISE", "MELO", "DEFER"): "adds modules that no change of weights can stand for",
    ("MEND", "MALMEN"): "loads its trained editor from a pickle",
    ("QLoRA",): "edits a quantised model of its own",
    ("DINM", "DPO"): "needs training texts that a fact does not have",
    ("ULTRAEDIT", "SimIE"): "keeps state between edits that is not captured here",
}


def method_named(name: str) -> Method:
    for names, reason in REFUSED.items():
        if name.lower() in map(str.lower, names):
            raise InputError(
                f"editor=easyedit does not run {name}, which {reason}. Use a built-in editor, or "
                f"the hparams file of one of {', '.join(METHODS)}."
            )
    if name not in METHODS:
        raise unknown("EasyEdit method", name, METHODS)
    return METHODS[name]
