"""Checkpoint directories: links, locks, file modes, and manifests that cannot be trusted."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import stepfn as sf
from stepfn import loop
from stepfn.checkpoint import manifest as _manifest
from stepfn.checkpoint import reader, writer
from support import t
from test_checkpoint import STEP, after, names


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


LINKS = {
    "the checkpoint": os.symlink,
    "its files": lambda old, new: shutil.copytree(old, new, copy_function=os.symlink),
    "its files, hard": lambda old, new: shutil.copytree(old, new, copy_function=os.link),
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("first", [2, 3], ids=["replaced", "pruned"])
def test_nothing_is_changed_through_a_link(link, first, tmp_path):
    old, new = loop.Checkpoints(tmp_path / "old").save(after(2)), tmp_path / "new"
    before = contents(old)
    new.mkdir()
    LINKS[link](old, new / old.name)
    LINKS[link](old, new / ".step-00000003.0.partial")
    (new / "step-00000004").symlink_to(tmp_path / "gone")
    (new / ".lock").symlink_to(old / "manifest.json")

    checkpoints = loop.Checkpoints(new, keep=1)
    assert checkpoints.resume(after(0))[0].params["w"] == -2
    for steps in range(first, 6):
        checkpoints.save(after(steps), info="new")
    assert contents(old) == before
    assert [path.name for path in new.iterdir() if not path.is_symlink()] == ["step-00000005"]


def test_save_and_export_leave_what_a_link_leads_to(tmp_path):
    old = loop.Checkpoints(tmp_path / "old").save(after(2))
    before = contents(old)
    (tmp_path / "latest").symlink_to(old)
    (tmp_path / "w.pt").symlink_to(old / "manifest.json")
    with pytest.raises(sf.CheckpointError, match="is a link"):
        sf.save(after(3), tmp_path / "latest")
    loop.export_weights(after(3), tmp_path / "w.pt")
    assert contents(old) == before


def test_a_directory_may_be_a_link_to_another_disk(tmp_path):
    for name in ("run", "single"):
        (tmp_path / "disk" / name).mkdir(parents=True)
        (tmp_path / name).symlink_to(tmp_path / "disk" / name)
    for steps in range(4):
        loop.Checkpoints(tmp_path / "run", keep=2).save(after(steps))
        sf.save(after(steps), tmp_path / "single")
    assert names(tmp_path / "disk" / "run") == ["step-00000002", "step-00000003"]
    assert sf.load(tmp_path / "disk" / "single", after(0)).params["w"] == -3


JOB = """
import os, sys, types
from pathlib import Path
for name in ("stepfn", "stepfn.checkpoint"):  # without their __init__, which takes seconds
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [str(Path(sys.argv[1], *name.split(".")))]
from stepfn.checkpoint.files import locked
with locked(Path(sys.argv[2])):
    if not os.fork():  # a worker, which lives until stdin is closed
        print("locked", flush=True)
    sys.stdin.read()
"""


@contextmanager
def another_job(directory):
    command = [sys.executable, "-c", JOB, Path(sf.__file__).parent.parent, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"locked\n"
        yield job


def is_locked(directory):
    if not (directory / ".lock").exists():
        return False
    with open(directory / ".lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_job_keeps_others_out_until_it_is_killed(tmp_path):
    checkpoints = loop.Checkpoints(tmp_path / "run", keep=2)
    checkpoints.save(after(1), best=True)
    (checkpoints.save(after(2)) / "manifest.json").write_text("{")
    (tmp_path / "alias").symlink_to(tmp_path / "run")
    with another_job(tmp_path / "alias") as job:
        before = contents(tmp_path / "run")
        with pytest.raises(sf.CheckpointError, match="is in use"):
            checkpoints.save(after(3))
        with pytest.raises(sf.CheckpointError, match="is in use"), checkpoints.locked():
            pass
        with checkpoints, pytest.warns(sf.StepfnWarning, match="It is skipped"):
            assert checkpoints.resume(after(0))[0].params["w"] == -1
            assert checkpoints.best(after(0)).params["w"] == -1
        assert contents(tmp_path / "run") == before

        job.send_signal(signal.SIGKILL), job.wait()
        checkpoints.save(after(3))
    assert names(tmp_path / "run") == ["step-00000001", "step-00000002", "step-00000003"]


@pytest.mark.parametrize("background", [False, True])
def test_a_with_block_holds_the_lock_from_its_first_save(background, tmp_path):
    with loop.Checkpoints(tmp_path, background=background) as checkpoints:
        assert not is_locked(tmp_path)
        checkpoints.save(after(1)), checkpoints.wait()
        loop.Checkpoints(tmp_path).save(after(2))
        assert is_locked(tmp_path)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


def test_a_run_may_lock_again_and_another_in_its_process_may_not(tmp_path):
    run, other = loop.Checkpoints(tmp_path), loop.Checkpoints(tmp_path)
    with run.locked():
        with run.locked():
            other.save(after(1))
        with pytest.raises(sf.CheckpointError, match="is in use"), other.locked():
            pass
        assert is_locked(tmp_path)
    with other.locked():
        assert is_locked(tmp_path)
    assert names(tmp_path) == ["step-00000001"]


def fit(directory, **options):
    options = {"max_updates": 2, "checkpoint_dir": directory, "progress": False, **options}
    return sf.fit(STEP, after(0), [t(1)], **options)[0]


def test_fit_locks_its_directory_for_the_whole_run(tmp_path):
    seen = []
    fit(tmp_path, hooks=lambda *_: seen.append(is_locked(tmp_path)))
    assert seen == [True, True] and names(tmp_path) == ["step-00000002"]
    with another_job(tmp_path), pytest.raises(sf.CheckpointError, match="is in use"):
        fit(tmp_path, max_updates=4, hooks=lambda *_: seen.append("trained"))
    assert seen == [True, True]


def test_fit_holds_the_lock_from_its_resume_through_a_save_after_an_error(tmp_path):
    def noting(real):
        return lambda *arguments: seen.append(is_locked(tmp_path)) or real(*arguments)

    seen = []
    fit(tmp_path)
    with (
        mock.patch.object(reader, "read", noting(reader.read)),
        mock.patch.object(writer, "write", noting(writer.write)),
        pytest.raises(ZeroDivisionError),
    ):
        fit(tmp_path, max_updates=4, background=True, hooks=lambda *_: 1 / 0)
    assert seen == [True, True] and names(tmp_path) == ["step-00000002", "step-00000003"]


def test_a_fit_that_only_evaluates_needs_no_lock(tmp_path):
    fit(tmp_path)
    with another_job(tmp_path):
        assert fit(tmp_path, max_updates=0, validation=[t(1)]).params["w"] == -2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_has_a_lock_too(code, tmp_path):
    def in_another_process(work):
        if not (child := os.fork()):
            try:
                work()
            except sf.CheckpointError as error:
                os._exit(7 if "is in use" in str(error) else 1)
            finally:
                os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def second_job(*_):
        codes.append(in_another_process(lambda: loop.Checkpoints(tmp_path).save(after(9))))

    codes = []
    with mock.patch.object(fcntl, "flock", side_effect=OSError(code, "no locks")):
        die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        assert in_another_process(lambda: fit(tmp_path, hooks=die)) == -signal.SIGKILL
        assert fit(tmp_path, hooks=second_job).params["w"] == -2
    assert codes == [7, 7] and names(tmp_path) == ["step-00000002"]


def test_another_users_lock_is_respected(tmp_path):
    """NFS locks only a file that is open for writing, and another user's cannot be."""

    def as_another_user(path, flags, *rest, real=os.open, **more):
        if str(path).endswith(".lock") and flags & os.O_ACCMODE != os.O_RDONLY:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, flags, *rest, **more)

    with another_job(tmp_path), mock.patch.object(os, "open", as_another_user):
        with pytest.raises(sf.CheckpointError, match="is in use"):
            loop.Checkpoints(tmp_path).save(after(1))
        assert names(tmp_path) == [".lock"]


def test_a_save_behind_the_newest_is_refused_unless_that_is_damaged(tmp_path):
    newest = loop.Checkpoints(tmp_path).save(after(5))
    with pytest.raises(sf.CheckpointError, match="the later checkpoint step-00000005"):
        loop.Checkpoints(tmp_path).save(after(2))
    assert names(tmp_path) == ["step-00000005"]
    next(newest.glob("*.safetensors")).write_bytes(b"")
    loop.Checkpoints(tmp_path).save(after(2))
    assert names(tmp_path) == ["step-00000002", "step-00000005.unused-1"]


def test_only_damage_makes_a_resume_pass_over_a_checkpoint(tmp_path):
    checkpoints = loop.Checkpoints(tmp_path)
    checkpoints.save(after(1))
    file = next(checkpoints.save(after(2).with_extra("more", t(1))).glob("*.safetensors"))
    like, stale = after(0).with_extra("more", t(0)), OSError(errno.ESTALE, "Stale file handle")
    with pytest.raises(sf.CheckpointError, match="does not fit"):
        checkpoints.resume(after(0))
    flaky = mock.patch.object(reader, "sha256", side_effect=stale)
    with pytest.raises(sf.CheckpointError, match=r"Stale file handle$"), flaky:
        checkpoints.resume(like)
    assert checkpoints.resume(like)[0].params["w"] == -2
    for pointer in (file, file.with_name("manifest.json")):
        pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n")
        with pytest.raises(sf.CheckpointError, match=f"{pointer.name} is a Git LFS pointer.*pull$"):
            checkpoints.resume(like)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]


def test_a_checkpoint_that_cannot_be_deleted_does_not_end_the_run(tmp_path):
    def unlink(path, real=Path.unlink, **options):
        if path.parent.name == "step-00000001":
            raise OSError(errno.EBUSY, "Device or resource busy")
        real(path, **options)

    with mock.patch.object(Path, "unlink", unlink), pytest.warns(sf.StepfnWarning, match="busy"):
        assert fit(tmp_path, max_updates=4, checkpoint_every=1, keep=1).params["w"] == -4
    assert names(tmp_path) == ["step-00000001", "step-00000004"]
    fit(tmp_path, max_updates=5, keep=1)
    assert names(tmp_path) == ["step-00000005"]


@pytest.mark.parametrize("keep", [None, 30])
def test_a_save_reads_no_more_manifests_as_they_grow_in_number(keep, tmp_path):
    state, counts = after(0), []
    for _ in range(40):
        with mock.patch.object(_manifest, "_parse", wraps=_manifest._parse) as parse:
            loop.Checkpoints(tmp_path, keep=keep).save(state := STEP(state, t(1))[0])
        counts.append(parse.call_count)
    assert max(counts) == counts[0] and len(names(tmp_path)) == (keep or 40)


def test_syncing_as_the_file_system_can(tmp_path):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.EINVAL, "Invalid argument")):
        sf.save(after(1), tmp_path / "fuse")
    assert sf.load(tmp_path / "fuse", after(0)).params["w"] == -1
    failing = mock.patch.object(os, "fsync", side_effect=OSError(errno.EIO, "I/O error"))
    with pytest.raises(sf.CheckpointError, match="I/O error"), failing:
        sf.save(after(2), tmp_path / "fuse")
    state, full = after(1), mock.Mock()
    macos = mock.patch.multiple(fcntl, F_FULLFSYNC=51, fcntl=full, create=True)
    with macos, mock.patch.object(sys, "platform", "darwin"):
        sf.save(state, tmp_path / "mac")
    assert [call.args[1] for call in full.call_args_list] == [51] * 4  # two files, two directories


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_modes_follow_the_umask(umask, tmp_path):
    before = os.umask(umask)
    try:
        sf.save(after(1), tmp_path / "run")
        for name in ("w.pt", "w.safetensors"):
            loop.export_weights(after(1), tmp_path / name)
    finally:
        os.umask(before)
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask


@pytest.mark.parametrize("url", ["s3://b/w.pt", Path("gs://b/w.pt"), "zip::file:///w.pt"])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for write in (sf.save, loop.export_weights, lambda _, path: loop.Checkpoints(path)):
        with pytest.raises(sf.ArgumentError, match="not the URL"):
            write(after(1), url)
    sf.save(after(1), "run-12:30/a")
    assert names(tmp_path) == ["run-12:30"]


def test_a_manifest_past_the_limits_is_damaged(tmp_path):
    (tmp_path / "manifest.json").write_text('["]\\\\",' * 100_000)
    with pytest.raises(sf.CheckpointError, match=r"damaged.*200 levels"):
        loop.read_info(tmp_path)
    os.truncate(tmp_path / "manifest.json", 2**30 + 1)
    with pytest.raises(sf.CheckpointError, match=r"damaged.*limit"):
        loop.read_info(tmp_path)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_what_is_saved_can_be_read(tmp_path):
    for info in (nested(198), ['\\"[' * 300, "\\", "{" * 300]):
        sf.save(after(1), tmp_path, info=info)
        assert loop.read_info(tmp_path) == info
    with mock.patch.object(_manifest, "MAX_BYTES", 500_000):
        for bad in (nested(199), nested(5000), "x" * 500_000):
            with pytest.raises(sf.CheckpointError, match="`info`"):
                sf.save(after(2), tmp_path, info=bad)
    assert loop.read_info(tmp_path) == info


def test_any_missing_or_ill_typed_field_is_damage(tmp_path):
    state = STEP.init({"w": t(1, 2)})
    path = loop.Checkpoints(tmp_path).save(state)
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["sha256"]
    leaf, (file,) = manifest["leaves"]["params/w"], manifest["files"].values()
    piece = leaf["pieces"][0]

    def assert_refused():
        signed = {**manifest, "sha256": _manifest._checksum(manifest)}
        (path / "manifest.json").write_text(json.dumps(signed))
        with pytest.raises(sf.CheckpointError):
            sf.load(path, state)

    for table in (manifest, leaf, file, piece):
        for key, good in list(table.items()):
            for bad in (None, -1, "x", [], [{"$tensor": "x"}], {"x": 1}):
                table[key] = bad
                assert_refused()
            del table[key]
            if key != "managed":
                assert_refused()
            table[key] = good
    leaf["shape"] = piece["shape"] = [3]
    state = STEP.init({"w": t(1, 2, 3)})
    assert_refused()
