"""Put an adapter's tensors into a built model's modules, and check each kind of edit against numpy."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.module import join_path
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of, to_array
from fbmodel.passes.matrices import FLOATS
from fbmodel.passes.merging import (
    DOWN,
    GAIN,
    SCALE,
    SHIFT,
    TOKEN_ORDER,
    TOKEN_ROWS,
    UP,
    floats,
    has_row_for_each_input,
    is_table,
)
from fbmodel.transformers.adapters.config import MERGE_IT
from fbmodel.transformers.adapters.methods import Editor, MethodEditor, is_projection, table_factor
from fbmodel.transformers.adapters.reading import B_BIAS, MAGNITUDE, TOKENS, A, Adapter, B
from fbmodel.transformers.adapters.running import ModuleRunner, stored_matrix
from fbmodel.transformers.adapters.tree import Tree
from fbmodel.transformers.checking import are_close
from fbmodel.wording import listed

_ROWS_COMPARED = 1024


class Applied(NamedTuple):
    """`resized` has the old and new number of tokens or labels. With `unties`, tied weights now differ."""

    model: Model
    resized: dict[int, int]
    unties: bool


class AdapterApplier:
    def __init__(self, adapter: Adapter, base: Model, base_name: str) -> None:
        self._adapter, self._config, self._base_name = adapter, adapter.config, base_name
        self._tree, self._editor = Tree(base.replace()), Editor()
        # For each path of training, the path here.
        self._paths = self._tree.found(adapter.changes)
        self._factors = {path: table_factor(m) for path, m in self._tree.modules.items() if is_table(m)}
        self._resized: dict[int, int] = {}
        self._checked: set[object] = set()
        self._unties = False

    def result(self) -> Applied:
        changes = self._adapter.changes
        if unknown := changes.keys() - self._paths.keys():
            raise self._mismatch(f"it changes {listed(sorted(unknown))}, which that model lacks")
        self._check_targets()
        self._replace_saved()
        for name, change in changes.items():
            if TOKENS in change.parts:
                self._train_tokens(name, change.parts[TOKENS])
        for name, change in changes.items():
            if parts := {key: tensor for key, tensor in change.parts.items() if key != TOKENS}:
                self._add_lora(name, parts)
        return Applied(self._tree.finished(), self._resized, self._unties)

    def _check_targets(self) -> None:
        """A base with more layers has all of the adapter's modules too."""
        adapted = {name for name, change in self._adapter.changes.items() if change.parts.keys() - {TOKENS}}
        unlisted = {name for name in adapted if self._config.targets(name) is False}
        if self._config.is_set("ensure_weight_tying"):
            unlisted = {name for name in unlisted if not self._is_tied(self._paths[name])}
        if unlisted:
            raise self._damaged(
                f"has tensors for {listed(sorted(unlisted))}, which its config does not target"
            )
        have = {self._paths[name] for name in adapted}
        # A head that training did not have lies under none of these.
        tops = {path.partition(".")[0] for path in have}
        lacking = [
            path
            for path, module in self._tree.modules.items()
            if (is_projection(module) or is_table(module)) and module.methods and path not in have
            # sentence-transformers' stages come after the network that peft wraps.
            if not path[0].isdigit() and path.partition(".")[0] in tops and self._config.targets(path)
        ]
        if lacking and all(self._paths[name] == name for name in adapted):
            raise self._mismatch(f"it targets {listed(sorted(lacking))}, and has no tensors for them")

    def _replace_saved(self) -> None:
        tree, shared, own = self._tree, dict[tuple[str, str], AnyTensor](), dict[tuple[str, str], AnyTensor]()
        for name, change in self._adapter.changes.items():
            path = self._paths[name]
            for slot, tensor in (*change.shared.items(), *change.own.items()):
                if slot not in tree.modules[path] or tree.modules[path].slot(slot).tensor is None:
                    raise self._mismatch(f"it has {join_path(name, slot)}, which that model lacks")
                own[path, slot] = tensor
            for slot, tensor in change.shared.items():
                shared |= dict.fromkeys(tree.ties(path, slot), tensor)
        saved = shared | own
        for place in saved:
            # A file of safetensors has a copy for each of two tied tensors.
            others = (saved[tie] for tie in tree.ties(*place) if tie in saved)
            saved[place] = next(other for other in others if _are_equal(other, saved[place]))
        saved = {place: t for place, t in saved.items() if not self._has_already(*place, t)}
        # A weight's new method reads the new bias.
        for (path, slot), tensor in sorted(saved.items(), key=lambda item: item[0][1] == "weight"):
            if any(tie not in saved or saved[tie] is not tensor for tie in tree.ties(path, slot)):
                self._unties = True
                if tree.is_read_directly(path):
                    raise self._unfollowable(f"unties {path}, whose weight another module reads directly")
            module = tree.modules[path]
            if slot == "weight" and (is_projection(module) or is_table(module)):
                self._replace_matrix(path, tensor)
            else:
                self._replace_in_place(path, slot, tensor)
        for path, slot in saved:
            if slot == "bias" and is_projection(tree.modules[path]) and self._is_new_kind(path, "bias"):
                zeros = np.zeros((1, tree.sizes(path)[0]), np.float32)
                self._expect(path, self._runner(path)(zeros)[0], floats(saved[path, slot]))

    def _has_already(self, path: str, slot: str, tensor: AnyTensor) -> bool:
        """peft saves a whole embedding beside a LoRA of it. That can be borrowed."""
        old = self._tree.modules[path].contents[slot].value
        return _is_float(old) == _is_float(tensor) and _are_equal(old, tensor)

    def _replace_in_place(self, path: str, slot: str, tensor: AnyTensor) -> None:
        module = self._tree.modules[path]
        old = module.contents[slot].value
        is_resized = is_projection(module) and slot == "bias" and self._saves_weight(path)
        if not (_is_float(old) and _is_float(tensor)):
            raise self._unfollowable(f"replaces {join_path(path, slot)}, which is {info_of(old)}")
        if old.shape != tensor.shape and not is_resized:
            raise self._other_shape(join_path(path, slot), tensor, old.shape)
        self._tree.put(path, slot, tensor if info_of(tensor) == info_of(old) else floats(tensor))

    def _saves_weight(self, path: str) -> bool:
        changes = (self._adapter.changes[name] for name, here in self._paths.items() if here == path)
        return self._is_tied(path) or any("weight" in change.own | change.shared for change in changes)

    def _replace_matrix(self, path: str, weight: AnyTensor) -> None:
        tree = self._tree
        module, (inputs, outputs) = tree.modules[path], tree.sizes(path)
        if tree.readers(path, "weight") - {module}:
            self._replace_in_place(path, "weight", weight)
            return
        is_of_gguf = tree.model.metadata.get("source_format") == "gguf"
        if is_of_gguf and path.endswith((".c_attn", ".c_proj", ".c_fc")):
            weight = to_array(weight).T.copy()  # GPT-2's matrices are turned there.
        expected = (inputs, outputs) if has_row_for_each_input(module) else (outputs, inputs)
        # Only the number of tokens or labels may change, and no layer has those.
        may_grow = not any(part.isdigit() for part in path.split(".")) and module.class_name != "Conv1D"
        is_known = module.methods or _is_float(module.contents["weight"].value)
        first = int(may_grow)
        is_matrix = len(weight.shape) == 2 and _is_float(weight) and min(weight.shape)
        if not is_matrix or (is_known and weight.shape[first:] != expected[first:]):
            raise self._other_shape(f"{path}.weight", weight, expected)
        tree.put(path, "weight", weight)
        self._editor.edit(module, MethodEditor.use_own_weight, self._factors.get(path, 1.0))
        if is_known and weight.shape != expected:
            self._resized[expected[0]] = weight.shape[0]
            if is_projection(module):
                tree.widen_results(path, expected[0], weight.shape[0])

    def _train_tokens(self, name: str, rows: AnyTensor) -> None:
        """A tied head gets the embedding's rows, unless the adapter has others for it."""
        tree, path, ids = self._tree, self._paths[name], self._config.trained_tokens(name)
        self._check_adaptable(path)
        count, width = tree.sizes(path)[:: 1 if is_table(tree.modules[path]) else -1]
        if not ids or len(set(ids)) < len(ids) or rows.shape[:1] != (len(ids),):
            raise self._damaged(
                f"has trained tokens for {name}, which its trainable_token_indices do not fit"
            )
        if rows.shape != (len(ids), width) or not all(0 <= token < count for token in ids):
            raise self._mismatch(f"it trains tokens that {path}, with {count:,} rows of {width:,}, lacks")
        order = np.arange(count, dtype=np.int32)
        order[ids] = count + np.arange(len(ids))
        trained = {self._paths[other] for other, c in self._adapter.changes.items() if TOKENS in c.parts}
        apart = trained - {path}
        ties = [owner for owner, _ in tree.ties(path, "weight")] if is_table(tree.modules[path]) else [path]
        self._unties |= bool(apart.intersection(ties))
        for owner in (owner for owner in ties if owner not in apart):
            self._check_adaptable(owner)
            (module := tree.modules[owner]).add_parameter(TOKEN_ROWS, rows)
            module.add_attribute(TOKEN_ORDER, order)
            self._editor.edit(module, MethodEditor.use_trained_rows, self._factors.get(owner, 1.0))

    def _add_lora(self, name: str, parts: dict[str, AnyTensor]) -> None:
        path = self._paths[name]
        self._check_adaptable(path)
        self._check_parts(name, parts)
        module, scale = self._tree.modules[path], np.float32(self._config.scale(name))
        if DOWN in module:
            raise self._unfollowable(f"adapts {path} under two names")
        self._unties |= self._is_tied(path)
        is_checked = self._is_new_kind(path, tuple(map(info_of, parts.values())))
        before = self._runner(path) if is_checked or (MAGNITUDE in parts and module.methods) else None
        gain, shift = None, floats(parts[B_BIAS]) * scale if B_BIAS in parts else None
        if MAGNITUDE in parts and (before or _is_float(module["weight"])):
            gain, shift = self._dora(path, parts, scale, before)
        module.add_parameter(DOWN, parts[A])
        # With a row for each rank, the product reads a few long rows, and not many short ones.
        up = np.ascontiguousarray(to_array(parts[B]).T)
        with np.errstate(over="ignore"):
            folded = (scaled := floats(up) * scale).astype(up.dtype)
        module.add_parameter(UP, folded if (is_exact := np.array_equal(floats(folded), scaled)) else up)
        for slot, value in ((SCALE, None if is_exact else np.array(scale)), (GAIN, gain), (SHIFT, shift)):
            if value is not None:
                # As computed buffers, they stay float32 in a cast.
                module.add_attribute(slot, value.astype(np.float32), persistent=False)
        self._editor.edit(module, MethodEditor.add_products, self._factors.get(path, 1.0))
        if before and is_checked:
            self._check_lora(path, before, floats(parts[A]), floats(parts[B]) * scale, gain, shift)

    def _dora(
        self, path: str, parts: dict[str, AnyTensor], scale: np.float32, runner: ModuleRunner | None
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Each output's weights get the trained length. The bias keeps its own."""
        module = self._tree.modules[path]
        if runner:
            weight, bias = runner.matrix(self._tree.sizes(path)[0])
        else:
            weight = stored_matrix(module)
            bias = floats(module["bias"]) if "bias" in module else weight[0]
        lengths = np.linalg.norm(weight + floats(parts[A]).T @ (floats(parts[B]).T * scale), axis=0)
        if not lengths.all():
            raise self._unfollowable(f"is a DoRA, and {path} has an output whose weights are all zero")
        gain = floats(parts[MAGNITUDE]) / lengths
        return gain, (1 - gain) * bias if "bias" in module else None

    def _check_lora(
        self, path: str, before: ModuleRunner, a: NDArray[Any], b: NDArray[Any], gain: Any, shift: Any
    ) -> None:
        random = np.random.default_rng(0)
        x: NDArray[Any]
        if path in self._factors:
            x = random.integers(a.shape[1], size=2)
            low = a.T[x] * self._factors[path]
        else:
            x = random.standard_normal((2, a.shape[1]), np.float32)
            low = x @ a.T
        expected = (before(x) + low @ b.T) * (1 if gain is None else gain) + (0 if shift is None else shift)
        self._expect(path, self._runner(path)(x), expected)

    def _check_adaptable(self, path: str) -> None:
        """One that this task never uses, such as BERT's pooler in an embedder, is adapted to no effect."""
        module = self._tree.modules[path]
        if not (is_projection(module) or is_table(module)):
            raise self._unfollowable(f"adapts {path}, a {module.class_name} and no projection or embedding")
        if self._tree.is_read_directly(path):
            raise self._unfollowable(f"adapts {path}, whose weight the model reads without calling it")

    def _check_parts(self, name: str, parts: dict[str, AnyTensor]) -> None:
        path, rank = self._paths[name], self._config.rank(name)
        module, (inputs, outputs) = self._tree.modules[path], self._tree.sizes(path)
        shapes: dict[str, tuple[int, ...]] = {A: (rank, inputs), B: (outputs, rank)}
        shapes |= {B_BIAS: (outputs,)} if self._config.is_set("lora_bias") else {}
        shapes |= {MAGNITUDE: (outputs,)} if self._config.is_set("use_dora") else {}
        if odd := shapes.keys() ^ parts.keys():
            raise self._damaged(f"and its config disagree on whether {name} has the {listed(sorted(odd))}")
        if parts[A].shape[:1] != (rank,):
            raise self._damaged(
                f"has the A {info_of(parts[A])} for {name}, where its config gives the rank {rank}"
            )
        # The sizes of a quantized matrix that nothing uses are not known.
        for key, shape in shapes.items() if module.methods or _is_float(module["weight"]) else ():
            if parts[key].shape != shape:
                raise self._other_shape(f"the {key} of {name}", parts[key], shape)

    def _is_tied(self, path: str) -> bool:
        return "weight" in self._tree.modules[path] and len(self._tree.ties(path, "weight")) > 1

    def _is_new_kind(self, path: str, edit: object) -> bool:
        """Whether it runs, and no module like it in another layer was checked after such an edit."""
        kind = tuple(part for part in path.split(".") if not part.isdigit()), edit
        if kind in self._checked or not self._tree.modules[path].methods:
            return False
        self._checked.add(kind)
        return True

    def _runner(self, path: str) -> ModuleRunner:
        return ModuleRunner(self._tree.model, self._tree.modules[path])

    def _expect(self, path: str, ours: NDArray[Any], expected: NDArray[Any]) -> None:
        if not are_close(ours, expected):
            raise self._unfollowable(f"changes {path}, which then gives other numbers than numpy")

    def _other_shape(self, what: str, tensor: AnyTensor, shape: tuple[int, ...]) -> ValidationError:
        return self._mismatch(f"it has {what} as {list(tensor.shape)}, and that model needs {list(shape)}")

    def _mismatch(self, problem: str) -> ValidationError:
        named = f", which is {self._config.base:.200}" * bool(self._config.base)
        return ValidationError(
            f"{self._adapter.name}: is no adapter of {self._base_name}: {problem}; "
            f"give the base that it was trained on{named}"
        )

    def _damaged(self, problem: str) -> ValidationError:
        return ValidationError(f"{self._adapter.name}: {problem}; save it again with peft")

    def _unfollowable(self, problem: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(f"{self._adapter.name}: {problem}, so it cannot stay apart; {MERGE_IT}")


def _is_float(tensor: AnyTensor) -> bool:
    return info_of(tensor).dtype in FLOATS


def _are_equal(first: AnyTensor, second: AnyTensor) -> bool:
    """In their numbers, whatever their types."""
    if identity_of(first) == identity_of(second):
        return True
    if first.shape != second.shape or info_of(first).dtype.block_size > 1:
        return False
    wide = DType.FLOAT64.numpy
    ours, theirs = (np.atleast_1d(to_array(tensor)) for tensor in (first, second))
    parts = (slice(start, start + _ROWS_COMPARED) for start in range(0, len(ours), _ROWS_COMPARED))
    return all(np.array_equal(ours[part].astype(wide), theirs[part].astype(wide)) for part in parts)
