"""A stand-in for `gcloud compute tpus tpu-vm`. A TPU is a folder in $CLOUD with a home for each
of two workers. It takes only flags that are in gcloud's reference for the command."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
commands = parser.add_subparsers(dest="verb", required=True)
for verb, positionals, valued, switches in [
    ("create", "name", "version accelerator-type network", "spot"),
    ("describe", "name", "format", ""),
    ("delete", "name", "", ""),
    ("ssh", "name", "worker command", ""),
    ("scp", "source target", "worker", "recurse"),
]:
    command = commands.add_parser(verb, allow_abbrev=False)
    for name in positionals.split():
        command.add_argument(name)
    for name in ["zone", "project", *valued.split()]:
        command.add_argument(f"--{name}", required=name in ("zone", "version"))
    for name in ["quiet", *switches.split()]:
        command.add_argument(f"--{name}", action="store_true")

assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
given = parser.parse_args(sys.argv[4:])
name, _, target = (given.target if given.verb == "scp" else given.name).partition(":")
tpu = Path(os.environ["CLOUD"], name)
homes = [tpu / "0", tpu / "1"][: 2 if getattr(given, "worker", "all") == "all" else 1]
if tpu.exists() == (given.verb == "create"):
    sys.exit("ALREADY_EXISTS" if tpu.exists() else "NOT_FOUND")

if given.verb == "create":
    for home in homes:
        home.mkdir(parents=True)
    (tpu / "state").write_text("READY")
    (tpu / "made").write_text(f"{given.accelerator_type} {given.version} spot={given.spot}")
elif given.verb == "describe":
    assert given.format == "value(state)"
    print((tpu / "state").read_text())
elif given.verb == "delete":
    shutil.rmtree(tpu)
elif (tpu / "state").read_text() != "READY":
    sys.exit("The TPU is not READY.")
elif given.verb == "scp":
    for home in homes:
        subprocess.run(
            ["cp", *["-r"] * given.recurse, given.source, f"{home}/{target}"], check=True
        )
else:
    shells = [
        subprocess.Popen(["bash", "-c", given.command], cwd=h, env=os.environ | {"HOME": str(h)})
        for h in homes
    ]
    sys.exit(max([shell.wait() for shell in shells]))
