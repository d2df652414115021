"""What in a checkpoint could run code in a reader that, unlike ours, imports and calls what a pickle names.

No list of harmful names can be complete, so this lists the harmless ones: those that torch's weights-only
loader allows, and common classes that only hold data. A name counts even if it is not called, since
several of these call what they are given.
"""

import re
from collections.abc import Iterable

# Each matches a whole name. A loose end would let "torch.serialization.os.system" through.
_WEIGHTS_ONLY = (
    r"collections\.(OrderedDict|Counter)",
    r"_codecs\.encode",
    r"builtins\.(bytearray|set|complex)",
    r"torch\.(Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout)",
    r"torch\.((q?u?int|b?float|complex|bits)\d\w*|bool|per_(tensor|channel)_\w+)",
    r"torch\.(cuda\.)?(sparse\.)?[A-Z][A-Za-z0-9]*(Tensor|Storage)",
    r"torch\.storage\._?(Typed|Untyped)Storage",
    r"torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor|(sparse|nested|xla)_tensor"
    r"|meta_tensor_no_storage|wrapper_subclass|device_tensor_from_(numpy|cpu_tensor))",
    r"torch\._tensor\._rebuild_from_type(_v2)?",
)
_DATA = (
    r"builtins\.(bool|bytes|dict|float|frozenset|int|list|long|object|range|slice|str|tuple|unicode|xrange)",
    r"copyreg\.(_reconstructor|__newobj__)",
    r"collections\.(defaultdict|deque)",
    r"argparse\.Namespace|types\.SimpleNamespace|decimal\.Decimal|fractions\.Fraction|uuid\.UUID",
    r"datetime\.(date|datetime|time|timedelta|timezone)",
    r"pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path",
    r"numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))",
    r"torch\.torch_version\.TorchVersion",
    # Lightning's hyperparameters, and Hydra's configuration among them.
    r"(lightning\.(fabric|pytorch)|lightning_fabric|pytorch_lightning)\.utilities\.(data|parsing)\.AttributeDict",
    r"omegaconf\.(dictconfig\.DictConfig|listconfig\.ListConfig|base\.(Container)?Metadata"
    r"|nodes\.(Any|Boolean|Bytes|Float|Integer|Path|String)Node)|typing\.Any",
)
# Whole modules and optimizers, as far as they are made of torch's own classes.
_LAYERS = (
    r"torch\.(nn\.modules|optim)\.[a-z]\w*\.[A-Z]\w+",
    r"torch\.(nn\.functional|_C\._nn)\.(relu|gelu|silu)",
    r"torch\.nn\.backends\.thnn\._get_thnn_function_backend",
)
_HARMLESS = "|".join((*_WEIGHTS_ONLY, *_DATA, *_LAYERS))


def hazards(names: Iterable[str]) -> list[str]:
    """Those of a pickle's `names` that are not known to be harmless."""
    harmless = re.compile(_HARMLESS, re.ASCII)  # Here, so that a load does not wait for it.
    return [str(name) for name in dict.fromkeys(names) if not harmless.fullmatch(name)]
