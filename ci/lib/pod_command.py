"""Usage: pod_command.py MANIFEST POD ADDRESS

Prints the variables and the command of the pod's container at that address, one to a line, as `env` takes them.
"""

import sys
from pathlib import Path
from typing import Any

import yaml


def value_of(variable: dict[str, Any], address: str) -> str:
    if "value" in variable:
        return str(variable["value"])
    return {"status.podIP": address}[variable["valueFrom"]["fieldRef"]["fieldPath"]]


def main(manifest: str, name: str, address: str) -> None:
    documents = yaml.safe_load_all(Path(manifest).read_text())
    [pod] = [each for each in documents if each["kind"] == "Pod" and each["metadata"]["name"] == name]
    [container] = pod["spec"]["containers"]
    variables = [f"{variable['name']}={value_of(variable, address)}" for variable in container.get("env", [])]
    print(*variables, *container["command"], sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
