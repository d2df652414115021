"""Find a module's names in a file whose own have a wrapper's or a checkpoint's prefix."""

from collections.abc import Collection, Sequence

from fbmodel.errors import ValidationError

# torch.compile adds it wherever it wraps a module.
_COMPILED = "_orig_mod."
_WRAPPERS = ("", "module.")


def module_names(file: str, names: Collection[str], wanted: Sequence[Sequence[str]]) -> dict[str, str] | None:
    """For each of the file's `names` that belongs to the module, what the module calls it.

    `wanted` has the tied names of each tensor that the module needs. None if no prefix accounts for them all.
    """
    if not wanted or all(any(name in names for name in tied) for tied in wanted):
        return None
    bare = {name.replace(_COMPILED, ""): name for name in names}
    for wrapper in _WRAPPERS:
        own = [{name.replace(_COMPILED, "").removeprefix(wrapper): name for name in tied} for tied in wanted]
        starts = {name.removesuffix(end) for end in own[0] for name in bare if f".{name}".endswith(f".{end}")}
        fitting = sorted(
            start for start in starts if all(any(start + end in bare for end in tied) for tied in own)
        )
        # A file that has some of the names as they are was not saved under a prefix.
        if "" in fitting or any(name in names for tied in wanted for name in tied):
            fitting = [start for start in fitting if not start]
        if len(fitting) > 1:
            raise ValidationError(
                f"{file} has this module's names under several prefixes {tuple(fitting[:5])}; "
                "take those of one from fbmodel.torch.state_dict"
            )
        if fitting:
            known = {end: name for tied in own for end, name in tied.items()}
            ends = {
                name: plain[len(fitting[0]) :] for plain, name in bare.items() if plain.startswith(fitting[0])
            }
            return {name: known.get(end, wrapper + end) for name, end in ends.items()}
    return None
