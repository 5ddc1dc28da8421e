"""moto's instances as machines: each is one of the test hosts."""

import base64
import shlex
import sys
import threading

import yaml

from tests.support.ec2 import REGION, refusal, variables

HOSTS = {"m6i.xlarge": "cpu", "g5.4xlarge": "a10"}
# ssh finds ~ in passwd, and the shell in HOME. The mount is the host's own, and ends with it.
_ONE_HOME = "sed s,:/root:,:$HOME:, /etc/passwd > ~/passwd && mount --bind ~/passwd /etc/passwd"
_LAST_WORDS = "tail -n 15 ~/*.log /tmp/raygpu-*/*.log /tmp/ray/session_latest/logs/monitor.* || :"


class Machines:
    """Gives each instance a host, and plays cloud-init's part with the key. It arms no switch."""

    def __init__(self, ec2, bed, monkeypatch):
        from moto.ec2.models.subnets import Subnet

        self.ec2, self.bed, self.ended, self.strays = ec2, bed, [], []
        self._ending = threading.Lock()
        network = ec2.client.create_vpc(CidrBlock="10.77.0.0/24")["Vpc"]["VpcId"]
        subnet = ec2.client.create_subnet(VpcId=network, CidrBlock="10.77.0.0/24")
        self.subnet = subnet["Subnet"]["SubnetId"]
        monkeypatch.setattr(
            Subnet, "get_available_subnet_ip", lambda _, instance: self._host(instance).address
        )
        ec2.launch = self.launch
        ec2.around("describe_instances", lambda _, answer: self._checked(answer()))
        ec2.around("terminate_instances", self._terminate)

    def config(self):
        return {
            "provider": "aws",
            "region": REGION,
            "subnets": [self.subnet],
            "private": True,
            "ssh_user": "root",
            "python": sys.executable,
            "worker_type": "g5.4xlarge",
            "instances": [{"name": "g5.4xlarge", "gpus": 2}],
            "setup": ["mkdir -p ~/bin && ln -sf /bin/true ~/bin/nvidia-smi"],  # NVML is a stub here
        }

    def launch(self, request, answer):
        assert request["SubnetId"] == self.subnet
        host = self.bed[HOSTS[request["InstanceType"]]]
        (key,) = yaml.safe_load(base64.b64decode(str(request["UserData"])))["ssh_authorized_keys"]
        with (self.bed.folder / "key.pub").open("a") as allowed:
            allowed.write(f"{key}\n")
        exports = shlex.join(["export", *map("=".join, variables(self.ec2.url).items())])
        host.run(f"echo {shlex.quote(exports)} 'PATH=~/bin:$PATH' > ~/.bashrc")
        host.run(_ONE_HOME)
        return self._checked(answer())

    def _checked(self, answer):
        """No client ever learns of an address but its host's."""
        for each in self.ec2.instances():
            if (each.private_ip, each.public_ip) != (self._host(each).address, None):
                self.strays.append((each.private_ip, each.public_ip))
                refusal("NotAHostOfTheTest")
        return answer

    def _terminate(self, request, answer):
        with self._ending:  # the caller and the head may both ask
            asked = [each for each in self.ec2.instances() if each.id in request["InstanceIds"]]
            for host in map(self._host, asked):
                print(host.run(_LAST_WORDS))  # shown if the test fails
                host.crash()
                host.boot()
                self.ended.append(host.name)
            return answer()

    def _host(self, instance):
        return self.bed[HOSTS[instance.instance_type]]
