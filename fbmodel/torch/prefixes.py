"""Find a module's names in a file whose own have a wrapper's or a checkpoint's prefix."""

from collections.abc import Collection, Mapping, Sequence

from fbmodel.errors import ValidationError

# torch.compile adds it wherever it wraps a module.
_COMPILED = "_orig_mod."
_WRAPPERS = ("", "module.")


def module_names(file: str, names: Collection[str], wanted: Sequence[Sequence[str]]) -> dict[str, str] | None:
    """For each of the file's `names` that belongs to the module, what the module calls it.

    `wanted` has the tied names of each tensor that the module needs. None if no prefix accounts for most.
    """
    if not wanted or all(any(name in names for name in tied) for tied in wanted):
        return None
    bare = {name.replace(_COMPILED, ""): name for name in names}
    # A file that has some of the names as they are was not saved under a prefix.
    is_unprefixed = any(name in names for tied in wanted for name in tied)
    fits, known = dict[tuple[str, str], int](), {}
    own = [(n, name) for n, tied in enumerate(wanted) for name in tied]
    for wrapper in _WRAPPERS:
        ends = {name.replace(_COMPILED, "").removeprefix(wrapper): (n, name) for n, name in own}
        known[wrapper] = {end: name for end, (_, name) in ends.items()}
        found = _found_by_prefix(bare, {end: n for end, (n, _) in ends.items()})
        fits |= {(wrapper, start): len(hit) for start, hit in found.items() if not (is_unprefixed and start)}
    most = max(fits.values(), default=0)
    if 2 * most <= len(wanted):
        return None
    wrapper = min(wrapper for (wrapper, _), count in fits.items() if count == most)
    start, *others = sorted(
        start for (used, start), count in fits.items() if (used, count) == (wrapper, most)
    )
    if start and others:
        if most < len(wanted):
            return None
        raise ValidationError(
            f"{file} has this module's names under several prefixes {(start, *others[:4])}; "
            "take those of one from fbmodel.torch.state_dict"
        )
    rests = {name: plain[len(start) :] for plain, name in bare.items() if plain.startswith(start)}
    return {name: known[wrapper].get(rest, wrapper + rest) for name, rest in rests.items()}


def _found_by_prefix(names: Collection[str], wanted: Mapping[str, int]) -> dict[str, set[int]]:
    found: dict[str, set[int]] = {}
    longest = max(map(len, wanted))
    for name in names:
        for at in range(max(len(name) - longest, 0), len(name)):
            if (not at or name[at - 1] == ".") and name[at:] in wanted:
                found.setdefault(name[:at], set()).add(wanted[name[at:]])
    return found
