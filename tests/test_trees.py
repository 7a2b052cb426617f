from jaxtrain.trees import leaves_under, with_leaves


def test_a_module_is_read_and_written_by_its_path():
    tree = {"net": {"layer1.0": {"w": 1}, "layer10": {"w": 2}}}
    assert leaves_under(tree, "net.layer1") == {"net.layer1.0.w": 1}
    assert with_leaves(tree, {"net.layer1.0.w": 5}) == {"net": {"layer1.0": {"w": 5}, "layer10": {"w": 2}}}
