"""What can be checked of the shipped files without a server."""

import json
import re
import subprocess

import pytest
import yaml

from harness.programs import docker_compose
from stack import CONFIG, build
from stack.panels import DASHBOARD

SERVICES = yaml.safe_load((CONFIG / "compose.yaml").read_text())["services"]


# The SDK prefers Grafana's new dashboard schema, which older Grafanas cannot import.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_checked_in_dashboard_is_what_the_script_generates():
    from stack.dashboard import render

    assert DASHBOARD.read_text() == render(), "run: python -m stack.dashboard"


@pytest.mark.stack
def test_compose_takes_the_file_and_its_two_variables(tmp_path):
    env = {"ALERT_WEBHOOK_URL": "http://127.0.0.1:1/hook", "OTLP_BIND_IP": "127.0.0.2"}
    command = [docker_compose(), "--file", CONFIG / "compose.yaml", "config", "--format=json"]
    done = subprocess.run(command, env=env | {"HOME": tmp_path}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    read = json.loads(done.stdout)
    assert read["configs"]["webhook-url"]["content"] == env["ALERT_WEBHOOK_URL"]
    assert {port["host_ip"] for port in read["services"]["collector"]["ports"]} == {"127.0.0.2"}


def test_no_group_has_more_rules_than_mimir_and_grafana_cloud_allow():
    files = (CONFIG / "prometheus/rules").iterdir()
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    assert max(len(group["rules"]) for group in groups) <= 20


def test_compose_publishes_only_on_loopback_by_default():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    hosts = {re.sub(r"\$\{\w+:-(.*?)\}", r"\1", port).split(":")[0] for port in ports}
    assert hosts == {"127.0.0.1"}


def test_the_configs_name_only_loopback_by_default():
    text = (CONFIG / "collector.yaml").read_text() + (CONFIG / "jaeger.yaml").read_text()
    addresses = re.findall(r"(?:endpoint|host): (.*)", text)
    assert {re.search(r":-(?:http://)?([^:}]+)", each)[1] for each in addresses} == {"127.0.0.1"}


def test_compose_mounts_files_that_exist_and_sets_variables_that_they_read():
    for name, service in SERVICES.items():
        mounts = [CONFIG / v.split(":")[0] for v in service["volumes"] if v.startswith("./")]
        assert all(mount.exists() for mount in mounts), name
        files = [file for mount in mounts for file in (mount, *mount.rglob("*")) if file.is_file()]
        text = "".join(file.read_text() for file in files)
        ours = [key for key in service.get("environment", {}) if not key.startswith("GF_")]
        assert [key for key in ours if key not in text] == [], name


def test_compose_runs_the_versions_that_are_tested():
    def pinned(module, path):
        return re.search(rf"{path} v(\S+)", (build.MODULES / module / "go.mod").read_text())[1]

    def tag(service):
        return SERVICES[service]["image"].split(":")[1].removeprefix("v")

    assert tag("collector") == pinned("collector", "collector/otelcol")
    assert tag("alertmanager") == pinned("alertmanager", "prometheus/alertmanager")
    # Prometheus 3.x.y is module 0.3xx.y, and Jaeger 2.x.y is in module 1.(x + 63).y.
    _, minor, patch = tag("prometheus").split(".")
    assert pinned("prometheus", "prometheus/prometheus") == f"0.3{minor:0>2}.{patch}"
    _, minor, patch = tag("jaeger").split(".")
    assert pinned("jaeger", "jaegertracing/jaeger") == f"1.{int(minor) + 63}.{patch}"
