"""Compiles the core with mypyc. Where that cannot be done, the package installs without it and runs the same source."""

import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

core = SimpleNamespace(**runpy.run_path("asyncstreams/_build.py"))
MYPY_OPTIONS = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
PROBE = "#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return NULL; }\n"


class BuildOnEveryCore(build_ext):
    """Setuptools can build extensions side by side, but not the many files of one."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        self.parallel = True
        super().build_extensions()


class BuildCore(build_ext):
    """Calls mypyc only now, and not each time that pip asks this file for metadata."""

    def run(self):
        self.extensions = []
        if self.inplace and core.is_built():
            return
        folder = Path("asyncstreams") if self.inplace else Path(self.build_lib, "asyncstreams")
        for earlier in folder.rglob(f"*{EXTENSION_SUFFIXES[0]}"):
            earlier.unlink()
        try:
            self._try_the_compiler()
            self._compile()
        except (Exception, SystemExit) as error:
            print(f"asyncstreams: the core is not compiled, and will run as plain Python: {error!r}", file=sys.stderr)

    def _try_the_compiler(self):
        """mypyc takes a while to write its C, which is wasted without a compiler and Python's headers."""
        with TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text(PROBE)
            self._build([Extension("probe", [str(Path(folder, "probe.c"))])], folder, folder, inplace=False)

    def _compile(self):
        from mypyc.build import mypycify

        extensions = mypycify(
            [*MYPY_OPTIONS, *map(str, core.sources())],
            opt_level="1",
            debug_level="0",
            multi_file=True,
            group_name=f"asyncstreams.{core.extension_name()}",
        )
        for extension in extensions:  # mypyc writes the headers into a folder that it does not tell the compiler of.
            extension.include_dirs.append("build/asyncstreams")
        self._build(extensions, self.build_lib, self.build_temp, inplace=self.inplace)

    def _build(self, extensions, library, temporary, *, inplace):
        self.distribution.ext_modules = extensions
        compiler = BuildOnEveryCore(self.distribution)
        compiler.build_lib, compiler.build_temp, compiler.inplace = library, temporary, inplace
        compiler.ensure_finalized()
        compiler.run()


# This extension only makes setuptools call `BuildCore`, and tag the wheel with its platform.
setup(ext_modules=[Extension("asyncstreams._compiled", [])], cmdclass={"build_ext": BuildCore})
