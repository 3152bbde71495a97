"""TFDS's own builders prepare part of the real files. Only their download is replaced."""

import importlib.util
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
from helpers import KEY, ROOT, benchmark_of, png, write_files

import metadeconf as md
from experiments import cifar_fs as cifar_experiment
from experiments import coil100 as coil_experiment
from experiments import omniglot as omniglot_experiment
from experiments.datasets import cifar_fs, omniglot, poses
from experiments.datasets.images import resized

needs_tensorflow = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow"), reason="preparing images needs the tfds extra"
)


def prepare(name, data_dir, downloaded, file_format="tfrecord"):
    import tensorflow_datasets as tfds

    builder = tfds.builder(name, data_dir=data_dir, file_format=file_format)
    generate = builder._split_generators
    at_hand = types.SimpleNamespace(download_and_extract=lambda urls: downloaded)
    builder._split_generators = lambda dl_manager: generate(at_hand)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return str(data_dir)


def by_class(images, classes):
    return sorted(zip(classes.tolist(), (image.tobytes() for image in images), strict=True))


@pytest.fixture(scope="module")
def coil(real_data, tmp_path_factory):
    """A folder of five objects as the publishers' colour files, and TFDS's folder of them."""
    real, folder = poses.load_coil(real_data("coil100")), tmp_path_factory.mktemp("coil")
    files = {
        f"coil-100/obj{number}__{round(angle * 36)}.png": png(resized(image, (128, 128, 3)))
        for image, angle, number in zip(*real[:3], strict=True)
        if number in (1, 2, 10, 11, 100)
    }
    return write_files(folder / "files", files), prepare(
        "coil100", folder / "tfds", folder / "files"
    )


@needs_tensorflow
def test_coil_from_tfds_is_coil_from_its_files(coil):
    files, data_dir = coil
    np.testing.assert_equal(poses.load_coil_tfds(data_dir), poses.load_coil(files))
    built = benchmark_of(coil_experiment, "--tfds", f"--data_dir={data_dir}")
    assert "3 / 1 / 1" in built.description


@needs_tensorflow
def test_a_pool_is_read_without_tensorflow(coil):
    program = f"""
import sys
import metadeconf as md
pool = md.data.from_tfds(
    "coil100", input="image", label="angle", task="object_id", data_dir={coil[1]!r}
)
print(pool.x.shape, pool.x.dtype, pool.y.max(), min(pool.tasks), "tensorflow" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output.strip() == "(360, 128, 128, 3) uint8 355 obj1 False"


@needs_tensorflow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_cifar_from_tfds_is_split_by_class(real_data, tmp_path, file_format):
    images, classes, splits = cifar_fs.load(real_data("cifar_fs"))
    _, firsts = np.unique(classes, return_index=True)
    kept = (firsts[:, None] + np.arange(4)).ravel()
    names, labels = np.unique(classes[kept], return_inverse=True)
    planes = images[kept].transpose(0, 3, 1, 2).reshape(400, -1)
    records = np.column_stack([labels // 5, labels, planes]).astype(np.uint8)
    files = {
        "train.bin": records[::2].tobytes(),
        "test.bin": records[1::2].tobytes(),
        "fine_label_names.txt": "\n".join(names),
        "coarse_label_names.txt": "\n".join(f"group{number}" for number in range(20)),
    }
    write_files(tmp_path / "cifar-100-binary", files)
    data_dir = prepare("cifar100", tmp_path / "tfds", tmp_path, file_format)
    read = cifar_fs.load_tfds(data_dir)
    assert by_class(*read[:2]) == by_class(images[kept], classes[kept])
    np.testing.assert_equal(read[2], splits)
    built = benchmark_of(
        cifar_experiment, "--tfds", f"--data_dir={data_dir}", "--regularizers=none"
    )
    assert built.train.sample(KEY, 1).support.x.shape == (1, 5, 32, 32, 3)

    with pytest.raises(md.InputError, match=r"choose from .*coarse_label"):
        md.data.from_tfds("cifar100", input="image", label="name", data_dir=data_dir)
    (shard,) = (tmp_path / "tfds").glob("cifar100/*/cifar100-test.*")
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(md.InputError, match=r"test files in .* truncated"):
        cifar_fs.load_tfds(data_dir)


@needs_tensorflow
def test_omniglot_from_tfds_has_the_archives_images_and_split(omniglot_folder, tmp_path):
    """TFDS insists on all 1,623 characters, so this has two drawings of each."""
    for name in omniglot.ARCHIVES:
        with (
            zipfile.ZipFile(omniglot_folder / name) as whole,
            zipfile.ZipFile(tmp_path / name, "w") as part,
        ):
            for path in filter(
                lambda path: path.endswith(("_01.png", "_02.png")), whole.namelist()
            ):
                part.writestr(path, whole.read(path))
            part.extractall(tmp_path / name[:-4])
    background, evaluation = (tmp_path / name[:-4] for name in omniglot.ARCHIVES)
    downloaded = dict.fromkeys(("eval", "small1", "small2"), evaluation) | {"train": background}
    data_dir = prepare("omniglot", tmp_path / "tfds", downloaded)
    read, expected = omniglot.load_tfds(data_dir), omniglot.load(tmp_path, "file:///absent")
    assert by_class(*read) == by_class(*expected)  # The files are 1-bit PNGs.
    np.testing.assert_equal(omniglot.split(read.characters), omniglot.split(expected.characters))
    flags = ["--tfds", f"--data_dir={data_dir}", "--regularizers=none"]
    assert "1020 / 180 / 423" in benchmark_of(omniglot_experiment, *flags).description


def test_without_tensorflow_an_unprepared_data_set_names_the_extra(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "tensorflow" and find(name, *rest)
    )
    with pytest.raises(SystemExit, match=r"coil100 is not prepared .* Install the tfds extra"):
        coil_experiment.main(["--tfds", f"--data_dir={tmp_path}", f"--workdir={tmp_path}/run"])


def test_a_truncated_description_gets_a_message(tmp_path):
    write_files(tmp_path, {"coil100/2.0.0/dataset_info.json": '{"name": "co'})
    with pytest.raises(md.InputError, match="TFDS cannot open coil100"):
        poses.load_coil_tfds(str(tmp_path))
