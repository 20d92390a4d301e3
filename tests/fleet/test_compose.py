"""What needs no running fleet. The other tests run Compose's commands and health checks."""

import os
import re
import shutil
import subprocess

import pytest

from clmsite.config import Config
from tests.fleet.rig import COMPOSE_FILE, SERVICES, environment


def compose_config(**secrets):
    for program in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(program[0]):
            version = subprocess.run([*program, "version"], capture_output=True)
            if version.returncode == 0:
                flags = ["--env-file", os.devnull, "--file", COMPOSE_FILE, "--profile", "gpu"]
                env = {"PATH": os.environ["PATH"], **secrets}
                return subprocess.run([*program, *flags, "config"], env=env, capture_output=True)
    return pytest.skip("Docker Compose is not installed")


def test_compose_accepts_the_file_but_not_without_secrets():
    assert compose_config(REDIS_PASSWORD="a", POSTGRES_PASSWORD="b").returncode == 0
    assert compose_config().returncode != 0


def test_only_the_web_port_is_published_and_every_service_has_a_health_check():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["web"]
    assert all("healthcheck" in service for service in SERVICES.values())


def test_no_secret_has_a_default_and_every_setting_exists():
    text = COMPOSE_FILE.read_text()
    assert not re.search(r"\$\{\w*(PASSWORD|KEY|TOKEN):-[^}]", text)
    assert {name.lower() for name in re.findall(r"CLM_(\w+)", text)} <= set(Config.model_fields)


def test_a_single_machine_loads_neither_celery_nor_redis(tmp_path):
    code = (
        "import sys, clmsite.urls, clmsite.workers.server, clmsite.workers.child\n"
        "from clmsite.cli import Program; Program().main_help_text()\n"
        "print({'celery', 'kombu', 'redis'} & set(sys.modules))"
    )
    code = f"import django; django.setup()\n{code}"
    env = environment(data_dir=tmp_path) | {"DJANGO_SETTINGS_MODULE": "clmsite.settings"}
    assert subprocess.check_output(["python", "-c", code], env=env, text=True) == "set()\n"


def test_celery_checks_the_certificate_of_a_redis_with_tls(tmp_path):
    code = "from clmsite.fleet.celery_app import app; print(app.connection_for_write().ssl)"
    env = environment(data_dir=tmp_path, redis_url="rediss://127.0.0.1:1/0")
    env["DJANGO_SETTINGS_MODULE"] = "clmsite.settings"
    assert "CERT_REQUIRED" in subprocess.check_output(["python", "-c", code], env=env, text=True)
