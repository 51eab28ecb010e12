"""A server that runs exported scripts. Its ranks are forked, which spares each the imports.

It reads one request from each line, and answers with the ranks' exit statuses.
"""

import json
import os
import runpy
import signal
import socket
import sys
import traceback

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.pipelining  # noqa: F401
import torchvision  # noqa: F401
import transformers.modeling_utils  # noqa: F401

LONGEST_RUN_SECONDS = 240


def be_a_rank(request, rank, port):
    signal.alarm(LONGEST_RUN_SECONDS)
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(request["workers"]),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    sys.argv = [f"{request['folder']}/train.py", *request["arguments"]]
    sys.path[0] = request["folder"]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run(request):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    running = set()
    for rank in range(request["workers"]):
        running.add(os.fork() or be_a_rank(request, rank, port))
    statuses = []
    while running:
        pid, status = os.wait()
        running.remove(pid)
        statuses.append(status)
        for other in running if status else ():
            os.kill(other, signal.SIGKILL)
    return statuses


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
