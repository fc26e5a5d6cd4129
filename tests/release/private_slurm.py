"""A one-node Slurm cluster in namespaces of its own: it has only a loopback link, and ends with its first process."""

import contextlib
import os
import subprocess
from pathlib import Path

from live_jobs import wait_until

CONFIGURATION = """\
ClusterName=private
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
TmpFS={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=localhost CPUs={cpus} RealMemory=4000 Gres=gpu:{gpus}
PartitionName=only Nodes=localhost Default=YES
"""

# Without an address other than 127.0.0.1, the C library resolves no name for Slurm.
BOOT = """\
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file="$1/munge.key" --socket="$1/munge.socket" --pid-file="$1/munge.pid" \
  --log-file="$1/munge.log" --seed-file="$1/munge.seed"
slurmctld
slurmd
echo started
read -r _
"""


@contextlib.contextmanager
def private_slurm(folder, environment, cpus, gpus):
    """Gives a function that runs a command in the cluster and returns its output."""
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, cpus=cpus, gpus=gpus))
    # Slurm takes any files for GPUs.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-{gpus - 1}]\n")
    for number in range(gpus):
        (folder / f"card{number}").touch()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    environment = os.environ | environment | {"SLURM_CONF": str(folder / "slurm.conf")}
    environment["PATH"] += ":/usr/sbin"
    namespaces = ["--net", "--uts", "--mount", "--pid"]
    boot = ["unshare", *namespaces, "--mount-proc", "--kill-child", "bash", "-c", BOOT, "boot", folder]
    with subprocess.Popen(boot, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "started\n"
        first = Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text().strip()

        def run(*command):
            inside = ["nsenter", f"--target={first}", *namespaces, "env", "-C", folder.parent, *map(str, command)]
            return subprocess.run(inside, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

        wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", pause=0.5)
        yield run
