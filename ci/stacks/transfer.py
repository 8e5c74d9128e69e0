"""Usage: transfer.py nixl|mooncake

One process writes a buffer into another and reads one back, and each checks every byte.
"""

import ctypes
import multiprocessing
import random
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

LENGTH = 4 << 20
PATIENCE = 60


class Nixl:
    def __init__(self, name: str, address: int) -> None:
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(backends=["UCX"]))
        self.agent.register_memory([(address, LENGTH, 0, "")], "DRAM")
        self.address = address

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.address

    def meet(self, card: Any) -> None:
        self.peer, self.peer_address = self.agent.add_remote_agent(card[0]), card[1]

    def transfer(self, operation: str) -> None:
        local, remote = (
            self.agent.get_xfer_descs([(address, LENGTH, 0)], "DRAM") for address in (self.address, self.peer_address)
        )
        handle = self.agent.initialize_xfer(operation, local, remote, self.peer)
        state, deadline = self.agent.transfer(handle), time.monotonic() + PATIENCE
        while state == "PROC" and time.monotonic() < deadline:
            state = self.agent.check_xfer_state(handle)
        require(state == "DONE", f"the {operation} ended as {state}")
        handle.release()


class Mooncake:
    def __init__(self, name: str, address: int) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        require(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0, f"the {name} did not start")
        require(self.engine.register_memory(address, LENGTH) == 0, f"the {name} registered no memory")
        self.address = address

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.address

    def meet(self, card: Any) -> None:
        self.peer, self.peer_address = card

    def transfer(self, operation: str) -> None:
        call = getattr(self.engine, f"transfer_sync_{operation.lower()}")
        require(call(self.peer, self.address, self.peer_address, LENGTH) == 0, f"the {operation} failed")


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def pattern(operation: str) -> bytes:
    return random.Random(operation).randbytes(LENGTH)


def receive(pipe: Connection) -> Any:
    require(pipe.poll(PATIENCE), "the other process is silent")
    return pipe.recv()


def start(library: str, name: str, pipe: Connection) -> tuple[Nixl | Mooncake, bytearray]:
    memory = bytearray(LENGTH)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    end: Nixl | Mooncake = Nixl(name, address) if library == "nixl" else Mooncake(name, address)
    pipe.send(end.card())
    end.meet(receive(pipe))
    return end, memory


def target(library: str, pipe: Connection) -> None:
    _end, memory = start(library, "target", pipe)
    receive(pipe)
    require(memory == pattern("WRITE"), "the WRITE brought wrong data")
    memory[:] = pattern("READ")
    pipe.send("filled")
    receive(pipe)


def initiator(library: str, pipe: Connection) -> None:
    end, memory = start(library, "initiator", pipe)
    memory[:] = pattern("WRITE")
    end.transfer("WRITE")
    pipe.send("written")
    receive(pipe)
    end.transfer("READ")
    pipe.send("read")
    require(memory == pattern("READ"), "the READ brought wrong data")


def main() -> None:
    require(sys.argv[1:] in (["nixl"], ["mooncake"]), __doc__)
    roles = zip((target, initiator), multiprocessing.Pipe())
    processes = [multiprocessing.Process(target=role, args=(sys.argv[1], pipe), daemon=True) for role, pipe in roles]
    for process in processes:
        process.start()
    for process in processes:
        process.join(3 * PATIENCE)
        require(process.exitcode == 0, f"a process ended with {process.exitcode}")
    print(f"both processes checked {LENGTH} bytes")


if __name__ == "__main__":
    main()
