import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.pool import ThreadPool
from gpuclaim.workloads import kmeans
from gpuclaim.workloads.kmeans import first_centres
from tests.unit.pool.strict_cupy import strict_cupy

TRUE_CENTRES = np.array([[10.0, 10], [30, 60], [70, 20]])
BLOBS = np.random.default_rng(0).normal(TRUE_CENTRES, 1, (50, 3, 2)).reshape(-1, 2)
CLOUD = np.random.default_rng(0).normal(size=(101, 3))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain_kmeans(points, k, seed=0, iterations=100):
    points = points.astype(float).reshape(len(points), -1)
    centres = first_centres(points, k, seed)
    for _ in range(iterations):
        labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        before, centres = centres, np.array([points[labels == n].mean(axis=0) for n in range(k)])
        if np.array_equal(before, centres):
            break
    return centres


def run(line, pool=None):
    kmeans.run(pool or ThreadPool(2, xp=np), line.split())


def cluster(points, line, pool=None):
    np.save("data.npy", points)
    run(f"data.npy {line}", pool)
    return np.load("centres.npy")


def test_any_number_of_workers_agrees_with_plain_numpy(rig):
    expected = plain_kmeans(CLOUD, 4, seed=5, iterations=3)
    for pool in map(rig.pool, rig.layouts):
        assert np.allclose(cluster(CLOUD, "-k 4 --seed 5 --iterations 3", pool), expected)


def test_it_finds_the_true_centres(capsys):
    assert np.allclose(sorted(cluster(BLOBS, "-k 3").tolist()), TRUE_CENTRES, atol=0.5)
    assert ": converged after 2 iterations" in capsys.readouterr().out


def test_ties_do_not_depend_on_the_number_of_workers():
    grid = np.random.default_rng(0).integers(0, 5, (60, 2)) / 10
    for seed in range(4):
        one, many = (cluster(grid, f"-k 5 --seed {seed}", ThreadPool(n, np)) for n in (1, 7))
        assert np.allclose(one, many)


@pytest.mark.parametrize(
    "points",
    [
        *[BLOBS.astype(dtype) for dtype in ("u1", ">i4", "f2", ">f4", np.longdouble)],
        np.asfortranarray(BLOBS),
        BLOBS[:, 0],
        BLOBS + 1e10,
        BLOBS[:3],
    ],
)
def test_files_as_people_save_them(strict, points):
    centres = cluster(points, "-k 3", strict.pool((3, 1, 3, 0, 1)))
    assert np.allclose(centres, plain_kmeans(points, 3), rtol=0, atol=1e-4)


def test_a_centre_without_points_stays_put(capsys):
    assert cluster(np.ones((5, 1), bool), "-k 2").tolist() == [[1], [1]]
    assert "1 centre attracted no point" in capsys.readouterr().out


@pytest.mark.parametrize(("free_memory", "uploads"), [(1 << 20, 1), (0, 2)])
def test_data_that_does_not_fit_is_streamed(monkeypatch, free_memory, uploads):
    monkeypatch.setattr(kmeans, "_BATCH_VALUES", 500)
    points, xp = np.tile(BLOBS, (20, 1)), strict_cupy(1, free_memory)
    assert np.allclose(cluster(points, "-k 3", ThreadPool(1, xp)), plain_kmeans(points, 3))
    assert xp.machine.uploaded // points.nbytes == uploads
    assert (xp.machine.peak < points.nbytes / 2) == (uploads > 1)


NOT_NPY = r"data.npy is not a whole .npy file .* with numpy.save"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, NOT_NPY),
        (lambda file: np.savez(file, BLOBS), NOT_NPY),
        (lambda file: np.savetxt(file, BLOBS), NOT_NPY),
        (lambda file: pickle.dump(BLOBS, file), NOT_NPY),
        (lambda file: np.save(file, {"points": 1}), "Python objects"),
        (lambda file: (np.save(file, BLOBS), file.truncate(500)), NOT_NPY),
        (lambda file: (np.save(file, BLOBS), file.truncate(30)), NOT_NPY),
        (lambda file: np.save(file, BLOBS * 1j), "not real numbers"),
        (lambda file: np.save(file, np.zeros(4, "f4,f4")), "not real numbers"),
        (lambda file: np.save(file, np.zeros((4, 2, 2))), "reshape it"),
        (lambda file: np.save(file, np.zeros((0, 2))), "holds no data"),
        (lambda file: np.save(file, BLOBS[:2]), "-k is 3, but data.npy has only 2 rows"),
        (lambda file: np.save(file, [[1, 2], [3, 4], [5, np.nan]]), "nan in row 2, column 1"),
        (lambda file: np.save(file, np.array([1, np.inf, 2], "f2")), "inf in row 1"),
        (lambda file: np.save(file, [1, 2, 1e200]), "1e[+]200 in row 2"),
    ],
)
def test_unusable_files(write, message):
    with open("data.npy", "wb") as file:
        write(file)
    with pytest.raises(RequestError, match=message):
        run("data.npy -k 3")
    assert os.listdir() == ["data.npy"]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        *[(name, "is the input") for name in ("data.npy", "soft", "hard")],
        *[(name, "not a regular file") for name in (".", "new/", "pipe")],
        ("absent/centres.npy", "there is no folder"),
    ],
)
def test_unusable_destinations(out, message):
    np.save("data.npy", BLOBS)
    os.symlink("data.npy", "soft")
    os.link("data.npy", "hard")
    os.mkfifo("pipe")
    with pytest.raises(RequestError, match=message):
        run(f"data.npy -k 3 --out {out}")
    assert np.array_equal(np.load("data.npy"), BLOBS)


def test_the_named_file_is_replaced_whole_or_not_at_all(monkeypatch):
    def full_disk(fd):
        raise OSError(28, "No space left on device")

    np.save("data.npy", BLOBS)
    run("data.npy -k 3 --out result")
    saved = Path("result").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(GpuClaimError, match="cannot write result: No space"):
        run("data.npy -k 2 --out result")
    assert Path("result").read_bytes() == saved
    assert sorted(os.listdir()) == ["data.npy", "result"]
