"""The lab cluster's accounting: slurmdbd over a private MariaDB.

slurmdbd listens on every address, so this is offered only inside the lab's own network.
"""

from pathlib import Path

PROGRAMS = ("mariadb-install-db", "mariadbd", "slurmdbd", "sacctmgr")
SLURM_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost={address}
AccountingStoragePass={folder}/state/munge.socket
AccountingStorageEnforce=limits,qos
"""
_SLURMDBD_CONF = """\
AuthType=auth/munge
AuthInfo=socket={state}/munge.socket
DbdHost=localhost
SlurmUser=root
PidFile={state}/slurmdbd.pid
LogFile={state}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def commands(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """Those that make the database, serve it, and run slurmdbd."""
    state = folder / "state"
    (folder / "slurmdbd.conf").touch(mode=0o600)
    (folder / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(state=state))
    common = ["--no-defaults", "--user=root", f"--datadir={state}/db", f"--tmpdir={state}"]
    common += ["--innodb-log-file-size=8M", "--innodb-flush-method=nosync"]
    files = [f"--socket={state}/db.socket", f"--pid-file={state}/db.pid"]
    return (
        ["mariadb-install-db", *common, "--skip-test-db"],
        ["mariadbd", *common, *files, "--bind-address=127.0.0.1", "--skip-grant-tables"],
        ["slurmdbd", "-D"],
    )
