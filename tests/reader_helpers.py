from muda_tf.data.readers.locations import find_labelled


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [str(root / name) for name in names]


def write_annotations(root, text, filename="list.txt"):
    create_files(root, "a.png", "b.png", "my pics/b, é.JPG")
    (root / filename).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / filename


def read_labels(location, known=()):
    return [name for _, name in find_labelled(location, known)]
