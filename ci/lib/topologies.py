#!/usr/bin/env python3
"""Prints a subnet for ibsim. The hosts are node1, node2 and so on.

fat-tree:LEAVES,SPINES,HOSTS  two tiers, with that many hosts on each leaf
pods:COUNT                    three tiers, with 324 hosts in each pod
back-to-back                  two hosts, and no switch
ring:SWITCHES                 with a host on each
irregular:SEED                parallel cables, mixed rates, hosts with two ports, and a router
"""

import random
import sys
from dataclasses import dataclass, field


@dataclass
class Node:
    kind: str
    name: str
    description: str
    spare_ports: int = 0
    cables: list[tuple["Node", int, str]] = field(default_factory=list)


class Subnet:
    def __init__(self) -> None:
        self.hosts: list[Node] = []
        self.others: list[Node] = []

    def switches(self, prefix: str, count: int) -> list[Node]:
        new = [Node("Switch", f"{prefix}{n}", f"{prefix}{n}") for n in range(1, count + 1)]
        self.others += new
        return new

    def host(self, switch: Node, rate: str = "4xHDR") -> Node:
        name = f"node{len(self.hosts) + 1}"
        self.hosts.append(Node("Hca", name, name))
        join(switch, self.hosts[-1], rate)
        return self.hosts[-1]

    def print(self) -> None:
        # Programs attach to the first node. A ConnectX-3 is asked about FDR10.
        for number, node in enumerate(self.hosts + self.others, start=1):
            print("vendid=0x2c9\ndevid=" + ("0xc738" if node.kind == "Switch" else "0x1003"))
            key = {"Switch": "switchguid", "Hca": "caguid", "Rt": "rtguid"}[node.kind]
            print(f"{key}={0x0002C90300000000 + 16 * number:#x}")
            ports = len(node.cables) + node.spare_ports
            print(f'{node.kind} {ports} "{node.name}" # "{node.description}"')
            own_lid = "" if node.kind == "Switch" else "lid 0 lmc 0 "
            for port, (peer, peer_port, rate) in enumerate(node.cables, start=1):
                print(f'[{port}] "{peer.name}"[{peer_port}] # {own_lid}"{peer.name}" lid 0 {rate}')
            print()


def join(one: Node, other: Node, rate: str = "4xHDR") -> None:
    one.cables.append((other, len(other.cables) + 1, rate))
    other.cables.append((one, len(one.cables), rate))


def add_pod(subnet: Subnet, leaves: list[Node], spines: list[Node], hosts: int) -> None:
    for leaf in leaves:
        for _ in range(hosts):
            subnet.host(leaf)
        for spine in spines:
            join(leaf, spine)


def fat_tree(subnet: Subnet, leaves: int, spines: int, hosts: int) -> None:
    add_pod(subnet, subnet.switches("leaf", leaves), subnet.switches("spine", spines), hosts)


def pods(subnet: Subnet, count: int) -> None:
    planes = [subnet.switches(f"core{plane}-", (count + 1) // 2) for plane in range(1, 19)]
    for pod in range(1, count + 1):
        spines = subnet.switches(f"spine{pod}-", 18)
        add_pod(subnet, subnet.switches(f"leaf{pod}-", 18), spines, 18)
        for spine, cores in zip(spines, planes):
            for uplink in range(18):
                join(spine, cores[(18 * pod + uplink) % len(cores)])


def back_to_back(subnet: Subnet) -> None:
    subnet.hosts.append(Node("Hca", "node1", "node1"))
    subnet.host(subnet.hosts[0])


def ring(subnet: Subnet, count: int) -> None:
    switches = subnet.switches("switch", count)
    for switch in switches:
        subnet.host(switch)
    for index, switch in enumerate(switches):
        join(switch, switches[(index + 1) % count])


def irregular(subnet: Subnet, seed: int) -> None:
    dice = random.Random(seed)

    def rate() -> str:
        return dice.choice(["1x", "4x", "4x"]) + dice.choice("SDR DDR QDR FDR10 FDR EDR HDR".split())

    switches = subnet.switches("switch", dice.randint(8, 20))
    for index, switch in enumerate(switches[1:], start=1):
        join(switch, dice.choice(switches[:index]), rate())
    for _ in switches:
        join(*dice.sample(switches, 2), rate())
    for _ in range(40):
        host = subnet.host(dice.choice(switches), rate())
        host.description += " mlx5_0"
        host.spare_ports = dice.randint(0, 1)
        if dice.random() < 0.2:
            join(dice.choice(switches), host, rate())
    subnet.others.append(Node("Rt", "router", "router", spare_ports=1))
    join(dice.choice(switches), subnet.others[-1], "4xQDR")  # ibsim gives a router no other rate.
    for switch in switches:
        switch.spare_ports = dice.randint(0, 3)
    switches[0].description = switches[1].description = "unmanaged <switch>"


def main() -> None:
    shapes = {
        "fat-tree": fat_tree,
        "pods": pods,
        "back-to-back": back_to_back,
        "ring": ring,
        "irregular": irregular,
    }
    subnet = Subnet()
    try:
        shape, *numbers = sys.argv[1].replace(":", ",").split(",")
        shapes[shape](subnet, *map(int, numbers))
    except (IndexError, KeyError, TypeError, ValueError):
        sys.exit(__doc__)
    subnet.print()


if __name__ == "__main__":
    main()
