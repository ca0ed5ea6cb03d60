"""The command's logs give way to those that the app sets up, and a flag beats both."""

import json

import pytest

RUN = "run app:topology --input - --key id"
TO_FILE = "logging.basicConfig(level='INFO', filename='audit.log')"
OWN_FORMAT = "logging.basicConfig(level='DEBUG', format='mine %(message)s')"


@pytest.fixture
def run(shell):
    def run(set_up, flags="", *, in_resource="pass"):
        shell.app(f"""
            import logging, logging.config, sys
            {set_up}

            @resource
            async def late():
                {in_resource}
                yield

            def refund(row):
                logging.getLogger("audit").debug("checked")
                logging.getLogger("audit").info("refunded")

            topology = Topology("app", resources=[late])
            topology.source("in").for_each(refund)
        """)
        result = shell(f"{RUN} {flags}", [{"id": 1}])
        assert result.status == 0, result.err
        return result.err

    return run


@pytest.mark.parametrize("late", [False, True], ids=["on import", "in a resource"])
def test_basic_config_sends_the_logs_to_its_file(run, shell, late):
    shown = run("", in_resource=TO_FILE) if late else run(TO_FILE)
    assert shell.read("audit.log") == "INFO:audit:refunded\n"
    assert "Done in" in shown and "refunded" not in shown


def test_basic_config_sets_the_format_and_level_and_only_the_first_call_counts(run):
    shown = run(f"{OWN_FORMAT}; logging.basicConfig(level='ERROR', format='second')")
    assert "mine checked\nmine refunded\n" in shown and shown.count("refunded") == 1


def test_a_level_alone_keeps_the_commands_format(run):
    shown = run("logging.basicConfig(level='DEBUG')")
    assert "debug: [refund in[0]@1] checked\n" in shown and shown.count("checked") == 1


def test_an_added_handler_and_an_early_line_leave_the_console_in_place(run, shell):
    shown = run("logging.info('early'); logging.getLogger().addHandler(logging.FileHandler('audit.log'))")
    assert " early\n" in shown and "[refund in[0]@1] refunded\n" in shown
    assert shell.read("audit.log") == "refunded\n"


def test_dict_config_replaces_the_console(run, shell):
    handlers = {"file": {"class": "logging.FileHandler", "filename": "audit.log"}}
    config = {"version": 1, "handlers": handlers, "root": {"handlers": ["file"], "level": "INFO"}}
    assert "refunded" not in run(f"logging.config.dictConfig({config})")
    assert shell.read("audit.log") == "refunded\n"


def test_the_level_flag_beats_basic_config(run):
    shown = run(OWN_FORMAT, "--log-level info")
    assert "mine refunded" in shown and "checked" not in shown


@pytest.mark.parametrize(("set_up", "in_file"), [(OWN_FORMAT, ""), (TO_FILE, "INFO:audit:refunded\n")])
def test_the_format_flag_decides_what_standard_error_gets(run, shell, set_up, in_file):
    messages = [json.loads(line)["message"] for line in run(set_up, "--log-format json").splitlines()]
    assert messages.count("refunded") == 1
    assert shell.read("audit.log") == in_file


def test_other_commands_keep_their_output_clean(shell):
    shell.app("""
        import logging, sys
        logging.basicConfig(level="INFO", stream=sys.stdout)
        logging.info("imported")
        topology.source("in").sink("out")
    """)
    result = shell("describe app:topology")
    assert result.status == 0 and "imported" not in result.out + result.err
