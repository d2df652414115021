import copy
import pickle

import numpy as np
import pytest

import fbmodel
from fbmodel import EntityType, Module, TensorType, ValidationError
from tests.models import blocks_model, full_model, linear, parent, plain, saved


@pytest.fixture
def root():
    return fbmodel.load(saved(full_model())).module


def test_slots_keep_their_order_kinds_and_types(root):
    assert [(slot.name, slot.entity_type, slot.type) for slot in root.slots()] == [
        ("first", EntityType.MODULE, "Linear"),
        ("second", EntityType.MODULE, "Linear"),
        ("mask", EntityType.ATTRIBUTE, TensorType("bool", (2,))),
        ("config", EntityType.ATTRIBUTE, dict),
        ("long", EntityType.ATTRIBUTE, str),
        ("scale", EntityType.PARAMETER, TensorType("float32", (2,))),
        ("forward", EntityType.METHOD, fbmodel.Method),
        ("other", EntityType.METHOD, fbmodel.Method),
    ]
    assert list(root.methods) == ["forward", "other"]
    assert (root.optimize, root["first"].optimize) == (True, False)
    assert root.slot("first").to_module() is root["first"]
    with pytest.raises(ValidationError, match="not a module"):
        root.slot("scale").to_module()


def test_a_shared_module_is_one_object_with_equal_slots(root):
    assert root["first"] is root["second"]
    assert {root.slot("first.weight"): 1}[root.slot("second.weight")] == 1
    assert root.slot("scale") != full_model().module.slot("scale")


@pytest.mark.parametrize("path", ["nope", "first.nope", "scale.x", "", "first.", 3])
def test_a_missing_path_is_a_key_error(root, path):
    assert path not in root
    with pytest.raises(KeyError):
        root[path]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("scale", np.zeros(3, "f4"), r"holds float32\[2\], not float32\[3\]"),
        ("scale", np.zeros(2), r"not float64\[2\]"),
        ("scale", "text", "expected an array"),
        ("long", 3, "holds str, not int"),
        ("first", Module("Other"), "holds Linear, not Other"),
        ("forward", 3, "takes a method"),
    ],
)
def test_assignment_is_checked_against_the_type(root, path, value, message):
    with pytest.raises(ValidationError, match=message):
        root[path] = value


def test_assigning_changes_the_model_unties_it_and_leaves_the_file(tmp_path):
    path = tmp_path / "m.fbm"
    fbmodel.save(full_model(), path)
    before, loaded = path.read_bytes(), fbmodel.load(path)
    tensors = loaded.tensors
    loaded.module.slot("scale").value = np.array([5, 6], "f4")
    assert tensors["scale"].tolist() == [5, 6]
    again = fbmodel.load(saved(loaded))
    assert (again.tensors["scale"].tolist(), again.tensors["tied"].tolist()) == ([5, 6], [1, 10])
    assert path.read_bytes() == before


def test_slots_as_keys_move_weights_between_models():
    source, target = blocks_model(), fbmodel.load(saved(blocks_model()))
    source.module["blocks.1.conv.weight"] = np.full((2, 2), 9, "f4")
    weights = {target.module.slot(path): source.module[path] for path in source.tensors}
    for slot, value in weights.items():
        slot.value = value
    assert target.tensors["blocks.1.conv.weight"].tolist() == [[9, 9], [9, 9]]


def test_a_tree_refuses_cycles_repeated_names_and_dotted_children():
    child = linear(np.eye(2, dtype="f4"))
    root = parent("Root", child=child)
    with pytest.raises(ValidationError, match="contain itself"):
        child.add_module("up", root)
    with pytest.raises(ValidationError, match="already has a slot"):
        root.add_attribute("child", 1)
    with pytest.raises(ValidationError, match="cannot hold a dot"):
        root.add_module("a.b", Module())
    root.add_parameter("child.weight", np.zeros(1))
    with pytest.raises(ValidationError, match=r"have the path 'child\.weight'"):
        saved(root)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("verify", [False, True])
def test_a_model_can_be_copied_whole(duplicate, verify):
    original = fbmodel.load(saved(full_model()), verify=verify).model
    twin = duplicate(original)
    assert plain(twin) == plain(original)
    assert not np.shares_memory(twin.tensors["scale"], original.tensors["scale"])


def test_a_slot_that_began_as_none_takes_anything_for_good():
    module = fbmodel.Module()
    slot = module.add_attribute("cache", None)
    for value in (np.ones(2), np.ones(3, "i1"), "text", None):
        slot.value = value
        assert (slot.type, type(slot.value)) == (object, type(value))
    slot.value = np.ones(2)
    copy = fbmodel.Model(module=module).replace().module
    copy["cache"] = None
    assert (copy["cache"], module["cache"].tolist()) == (None, [1, 1])
