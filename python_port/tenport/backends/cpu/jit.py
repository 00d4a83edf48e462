"""Compiles kernels to machine code with LLVM, and runs them across threads."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from tenport.backends.cpu.llvm_kernel import render
from tenport.backends.disk_cache import DiskCache
from tenport.compiler.plan import Kernel
from tenport.lru import Lru

# Below this many elements, waking a thread costs more than it saves.
_ELEMENTS_A_THREAD = 1 << 17
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Code:
    """A loaded kernel. Its memory is released with it."""

    def __init__(self, machine: "llvm.TargetMachine", binary: bytes, tasks: int) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary))
        self._engine.finalize_object()
        self.function = _SIGNATURE(self._engine.get_function_address("kernel"))
        self.tasks = tasks


class Jit:
    def __init__(self, threads: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "tenport-kernel")
        self._host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._loaded: Lru[Code] = Lru(256)
        self._disk = DiskCache("cpu")

    def _machine(self) -> "llvm.TargetMachine":
        cpu, features = self._host
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)

    def load(self, kernel: Kernel) -> Code:
        def build() -> Code:
            text, tasks = render(kernel)
            key = f"{llvm.llvm_version_info} {self._host} {text}"
            return Code(self._machine(), self._disk.fetch(key, lambda: self._compile(text)), tasks)

        return self._loaded.fetch(kernel, build)

    def _compile(self, text: str) -> bytes:
        machine, module = self._machine(), llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_interleaving = True
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return bytes(machine.emit_object(module))

    def run(self, code: Code, words: int, table: int, elements: int) -> None:
        parts = max(1, min(self._threads, code.tasks, elements // _ELEMENTS_A_THREAD))
        ends = [code.tasks * i // parts for i in range(parts + 1)]
        others = [
            self._pool.submit(code.function, words, table, begin, end)
            for begin, end in itertools.pairwise(ends[1:])
        ]
        code.function(words, table, 0, ends[1])
        for future in others:
            future.result()
