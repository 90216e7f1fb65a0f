"""What to do about a leak."""

from torch import nn

_IN_SEQUENTIAL = "Run it in a MaskedSequential, and go on with the mask that it returns."
# Keyed by a part of the name of the module's class or of a torch.nn base class.
_BY_KIND = {
    **{
        kind: f"Swap in Masked{kind}, which loads the same state dict, and pass it the mask."
        for kind in ("BatchNorm", "GroupNorm", "InstanceNorm")
    },
    "LayerNorm": "It normalises over positions. Use masked_standardize or MaskedGroupNorm.",
    **dict.fromkeys(("Conv", "Pool", "Pad", "Upsample"), _IN_SEQUENTIAL),
    "RNN": "Run it in a MaskedSequential, or pack its input with pack_padded_sequence.",
    "Attention": "Pass it the padding mask, or use masked_softmax on its scores.",
    "Transformer": "Pass it the padding mask. torch's own layers want ~mask.",
    "Softmax": "Use masked_softmax.",
}
_BY_PROBE = {
    "nan": "Select instead of multiplying by the mask: clean the inputs with fill_padding.",
    "batch": "Look for a length that is the longest sample's, and for a mask whose rows are in "
    "another order than the samples (repeat, where repeat_interleave is meant).",
    "segments": "Give it the documents' borders: masked_attention takes segments=. A convolution "
    "or a recurrent layer needs one document in each row.",
    "parameters": "Look for a sqrt, log or division at the padding, and give it a harmless "
    "input with fill_padding(x, mask, 1).",
}
_LENGTHS = "It returns a mask or a length that is too long. Derive it with window_mask."
_OWN_CODE = (
    "Look in its own forward for a reduction, softmax, index, position number or sliced mask that "
    "ignores the samples' lengths. See masked_pool, masked_softmax and window_mask."
)


def suggest_fix(module: nn.Module, probe: str, has_wrong_length: bool) -> str:
    """The likeliest fix by hand for a leak in `module`."""
    if has_wrong_length:
        return _LENGTHS
    if probe in _BY_PROBE:
        return _BY_PROBE[probe]
    bases = [base for base in type(module).__mro__ if base.__module__.startswith("torch.nn.")]
    names = " ".join(base.__name__ for base in bases)
    if "Attention" in type(module).__name__:
        names += " Attention"
    return next((fix for kind, fix in _BY_KIND.items() if kind in names), _OWN_CODE)
