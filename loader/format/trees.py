"""Questions about the structure of inputs and outputs."""

from collections.abc import Iterator

from loader.records import Arg, Items, Member, Signature, Text, Tree

LEAF = Tree("leaf")
MAPPINGS = ("dict", "ordereddict", "defaultdict")


def positional(count: int) -> Tree:
    """The inputs of a call that takes so many leaves by position, and no keywords."""
    return Tree("tuple", (Tree("tuple", (LEAF,) * count), Tree("dict", (), Items(()))))


def count_leaves(tree: Tree) -> int:
    return 1 if tree.kind == "leaf" else sum(map(count_leaves, tree.children))


def subtrees(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in tree.children:
        yield from subtrees(child)


def keys(tree: Tree) -> tuple[Arg, ...] | None:
    """What each child is called, or None if children only have positions."""
    context = tree.context
    if tree.kind in ("leaf", "tuple", "list", "deque") or not isinstance(context, Items):
        return None
    # A dataclass has [fields, fields that are None], and a defaultdict has [factory, keys].
    if tree.kind == "defaultdict":
        context = context.items[-1] if context.items else None
    elif tree.kind == "class" and len(context.items) == 2 and isinstance(context.items[0], Items):
        context = context.items[0]
    if not isinstance(context, Items) or len(context.items) != len(tree.children):
        return None
    return context.items if tree.kind in MAPPINGS or all(type(k) is Text for k in context.items) else None


def member_label(cls: str, name: str) -> str:
    return f"<{cls.rpartition('.')[2]}.{name}>"


def _label(key: Arg) -> object:
    if isinstance(key, Items):
        return tuple(map(_label, key.items))
    if isinstance(key, Member):
        return member_label(key.cls, key.name)
    return key.value if isinstance(key, Text) else key


def labels(tree: Tree) -> list[object]:
    """The key of each child as a plain value, or its position if children have no keys."""
    return list(map(_label, keys(tree) or range(len(tree.children))))


def child_paths(tree: Tree, path: str) -> list[str]:
    by_attribute = tree.kind not in MAPPINGS
    return [f"{path}.{k}" if by_attribute and isinstance(k, str) else f"{path}[{k!r}]" for k in labels(tree)]


def leaf_paths(tree: Tree, path: str) -> list[str]:
    if tree.kind == "leaf":
        return [path]
    pairs = zip(tree.children, child_paths(tree, path), strict=True)
    return [leaf for child, name in pairs for leaf in leaf_paths(child, name)]


def parameters(signature: Signature) -> list[tuple[str, Tree]]:
    """The name and structure of each positional argument, then of each keyword argument."""
    args, kwargs = signature.in_tree.children
    keywords = [str(label) for label in labels(kwargs)]
    names = list(signature.arg_names or ())[: len(args.children)]
    if len({*names, *keywords}) != len(args.children) + len(keywords):
        stem = "arg_"
        while any(keyword.startswith(stem) for keyword in keywords):
            stem += "_"
        names = [f"{stem}{i}" for i in range(len(args.children))]
    return list(zip(names + keywords, args.children + kwargs.children, strict=True))


def input_paths(signature: Signature) -> list[str]:
    return [path for name, tree in parameters(signature) for path in leaf_paths(tree, name)]
