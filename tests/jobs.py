"""Real processes that form one job on loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile

from helpers import environment


class Process(subprocess.Popen):
    def __init__(self, words, devices):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (`job` closes it)
        env = environment(devices)
        command = [sys.executable, *map(str, words)]
        super().__init__(command, stdout=self.log, stderr=subprocess.STDOUT, env=env)

    def finish(self, status=0):
        """Waits for the end, and returns all that it printed."""
        self.wait(900)
        self.log.seek(0)
        printed = self.log.read()
        assert self.returncode == status, printed
        return printed


@contextlib.contextmanager
def job(commands, devices=1):
    """Starts `python WORDS...` for each command. More than one join each other."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = []
    try:
        for i, words in enumerate(commands):
            flags = f"--coordinator={address}", f"--processes={len(commands)}", f"--process-id={i}"
            processes.append(Process([*words, *(flags if len(commands) > 1 else ())], devices))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.log.close()
