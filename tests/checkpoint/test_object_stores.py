"""Checkpoints at URLs, against S3 and SFTP servers that the tests start on loopback."""

import contextlib
import io
import logging
import os
import re
import socket
import threading
import uuid

import boto3
import fsspec
import paramiko
import pytest
import torch
from moto.server import ThreadedMotoServer

from fabricore.checkpoint.sharded import consolidate
from fabricore.errors import FabricoreError
from fabricore.loggers import CSVLogger
from recipes import assert_same_bits, make_net, set_up, train, weights
from support import cpu_fabric, run_python, write_script

NAMES = ["last", "run[1]/l?st*#1"]


class S3:
    """A new bucket. Its contents are read through boto3, which knows no patterns."""

    def __init__(self, endpoint):
        self._client, self._bucket = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
        self._client.create_bucket(Bucket=self._bucket)
        self.url = f"s3://{self._bucket}"

    def files(self):
        return sorted(item["Key"] for item in self._client.list_objects_v2(Bucket=self._bucket).get("Contents", []))

    def write(self, name, content):
        self._client.put_object(Bucket=self._bucket, Key=name, Body=content)

    def read(self, name):
        return self._client.get_object(Bucket=self._bucket, Key=name)["Body"].read()


class Sftp:
    def __init__(self, port, folder):
        self._folder, self.url = folder, f"sftp://tester:secret-word@127.0.0.1:{port}{folder}"

    def files(self):
        return sorted(str(path.relative_to(self._folder)) for path in self._folder.rglob("*") if path.is_file())

    def write(self, name, content):
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_bytes(content)


def answering(function):
    """paramiko's server returns errors as codes."""

    def method(_, *args):
        try:
            result = function(*args)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return method


def attributes(path):
    return paramiko.SFTPAttributes.from_stat(os.stat(path), os.path.basename(path))


def open_handle(path, flags, _):
    handle = paramiko.SFTPHandle(flags)
    handle.readfile = handle.writefile = open(os.open(path, flags), "wb" if flags & os.O_WRONLY else "rb", 0)  # noqa: SIM115
    handle.stat = lambda: attributes(path)
    return handle


class LocalFiles(paramiko.SFTPServerInterface):
    open = answering(open_handle)
    stat = lstat = answering(attributes)
    list_folder = answering(lambda path: [attributes(entry.path) for entry in os.scandir(path)])
    chattr = answering(lambda path, attributes: os.chmod(path, attributes.st_mode))
    mkdir = answering(lambda path, _: os.mkdir(path))
    rmdir = answering(os.rmdir)
    remove = answering(os.remove)
    posix_rename = answering(os.replace)


class OneUser(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if (username, password) == ("tester", "secret-word") else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


@pytest.fixture(scope="module")
def sftp_port():
    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, LocalFiles)
                transport.start_server(threading.Event(), OneUser())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve)).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    for transport in transports:
        transport.close()


@pytest.fixture(scope="module")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(params=["s3", "sftp"])
def store(request, monkeypatch, tmp_path):
    if request.param == "sftp":
        # The client offers no key of this user's.
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        return Sftp(request.getfixturevalue("sftp_port"), tmp_path)
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    endpoint = request.getfixturevalue("s3_endpoint")
    for name, value in {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    return S3(endpoint)


def save_and_load(fabric, store_url, names, steps):
    """Two saves to each name, of which the second must be what is loaded."""
    model, optimizer = set_up(fabric)
    train(fabric, model, optimizer, range(steps))
    for name in names:
        for step in (0, steps):
            fabric.save(f"{store_url}/{name}", {"model": model, "optimizer": optimizer, "step": step})
        other, its_optimizer = set_up(fabric, seed=1)
        assert fabric.load(f"{store_url}/{name}", {"model": other, "optimizer": its_optimizer}) == {"step": steps}
        assert_same_bits(weights(other), weights(model))
    return weights(model)


@pytest.mark.slow
def test_plain_and_sharded_checkpoints_replace_each_other_and_nothing_else(store):
    # The second name, taken for a pattern, matches these.
    neighbours = ["run1/last#1", "run1/lost-one#1/index.pt", "run[1]/list#1"]
    for name in neighbours:
        store.write(name, b"not ours")
    plain, sharded = cpu_fabric(2, "ddp"), cpu_fabric(2, "fsdp")

    plain.launch(save_and_load, store.url, NAMES, 1)
    assert store.files() == sorted(neighbours + NAMES)

    expected = sharded.launch(save_and_load, store.url, NAMES, 2)
    ours = [file for file in store.files() if file not in neighbours]
    parts = [".metadata", "__0_0.distcp", "__1_0.distcp", "index.pt"]
    assert len(store.files()) == len(ours) + len(neighbours)
    for name in NAMES:
        assert sorted(os.path.basename(file) for file in ours if file.startswith(f"{name}/")) == parts
    assert len(ours) == len(parts) * len(NAMES)

    consolidate(f"{store.url}/{NAMES[1]}", f"{store.url}/{NAMES[0]}")
    whole = make_net(1)
    cpu_fabric(1, "auto").load(f"{store.url}/{NAMES[0]}", {"model": whole})
    assert_same_bits(weights(whole), expected)
    assert [file for file in store.files() if file.startswith("last")] == ["last"]


class Unpicklable:
    def __reduce__(self):
        raise RuntimeError("cannot be saved")


@pytest.mark.slow
def test_failures_keep_the_old_checkpoint_and_name_no_password(store):
    fabric, url = cpu_fabric(1, "auto"), f"{store.url}/{NAMES[1]}"
    fabric.save(url, {"step": 1})
    with pytest.raises(RuntimeError, match="cannot be saved"):
        fabric.save(url, {"step": Unpicklable()})
    assert (fabric.load(url), store.files()) == ({"step": 1}, [NAMES[1]])

    store.write("folder/notes.txt", b"mine")
    store.write("cut", b"PK")
    for error, call in (
        (FileNotFoundError, lambda: fabric.load(f"{store.url}/run*")),
        (FabricoreError, lambda: fabric.load(f"{store.url}/cut")),
        (IsADirectoryError, lambda: fabric.save(f"{store.url}/folder", {"step": 1})),
    ):
        with pytest.raises(error, match="checkpoint s") as caught:
            call()
        assert "secret-word" not in str(caught.value)
    assert store.files() == ["cut", "folder/notes.txt", NAMES[1]]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_save_to_s3_is_one_upload_and_outlasts_its_script(store, tmp_path, caplog):
    script = """
        import logging, sys, time
        from fabricore import Fabric

        class Slow(dict):
            def __reduce__(self):
                time.sleep(0.5)
                return dict, ()

            def __deepcopy__(self, memo):
                return self

        fabric, url = Fabric(accelerator="cpu", devices=1), sys.argv[1]
        try:
            fabric.save("s3://mistyped/last", {})
        except FileNotFoundError as error:
            print(error)
        try:
            fabric.checkpoints("s3://mistyped/run").restore({})
        except FileNotFoundError as error:
            print(error)
        fabric.save(f"{url}/last", {"step": 1})
        fabric.save(f"{url}/last", {"step": 2, "slow": Slow()}, blocking=False)
        """
    # A name has to be looked up, which asyncio leaves to an executor.
    endpoint = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    with caplog.at_level(logging.INFO, "werkzeug"):
        done = run_python(write_script(tmp_path, script), store.url, env={**os.environ, "AWS_ENDPOINT_URL": endpoint})
    assert done.stdout.count("There is no bucket 'mistyped'") == 2 and "failed" not in done.stderr
    writes = [re.search(r"(PUT|POST|DELETE) \S+", record.getMessage()) for record in caplog.records]
    assert [match[0] for match in writes if match] == [f"PUT /{store.url[5:]}/last"] * 2
    assert torch.load(io.BytesIO(store.read("last")), weights_only=False)["step"] == 2


@pytest.mark.slow
def test_series_and_logs_at_a_url(store):
    url = store.url

    def run(fabric, steps):
        state = {"model": fabric.setup(make_net())}
        series = fabric.checkpoints(f"{url}/run", keep=2)
        restored = series.restore(state)
        for step in steps:
            series.save(state, step)
        return restored, [CSVLogger(f"{url}/logs").version for _ in range(2)]

    assert [cpu_fabric(2, "fsdp").launch(run, steps) for steps in ([1, 2], [3])] == [(None, [0, 1]), (2, [2, 3])]
    assert {file.split("/")[1] for file in store.files() if file.startswith("run")} == {
        "step-00000002.ckpt",
        "step-00000003.ckpt",
    }


@pytest.mark.parametrize("store", ["sftp"], indirect=True)
def test_a_file_over_sftp_keeps_its_permissions(store, tmp_path):
    def run(fabric):
        fabric.save(f"{store.url}/last", {"step": 1})
        (tmp_path / "last").chmod(0o600)
        fabric.save(f"{store.url}/last", {"step": 2})

    cpu_fabric(1).launch(run)
    assert ((tmp_path / "last").stat().st_mode & 0o777, torch.load(tmp_path / "last")) == (0o600, {"step": 2})


@pytest.mark.parametrize("scheme", ["memory://", "file://{}/"])
def test_other_filesystems_take_names_as_they_are(scheme, tmp_path):
    def run(fabric):
        root = scheme.format(tmp_path) + "runs"
        save_and_load(fabric, root, NAMES[1:], 1)
        filesystem, path = fsspec.core.url_to_fs(root)
        return len(filesystem.find(path))

    assert [cpu_fabric(1, strategy).launch(run) for strategy in ("ddp", "fsdp")] == [1, 3]
