"""Writes the tests' PTX into a folder, as the fuzzer's first corpus: `python tests/sim/fuzz_seeds.py <folder>`."""

import pathlib
import sys

from hazard_cases import CASES, module
from instruction_forms import FORMS
from test_ptx_input import RARE_SYNTAX
from test_tensor_hazards import CASES as TENSOR_CASES
from test_tensor_hazards import module as tensor_module
from unit_launches import VARIANTS

if __name__ == "__main__":
    one_of_each = {form.opcode.split(".")[0] + form.result: form for form in FORMS}.values()
    texts = [RARE_SYNTAX, *(form.launch().ptx for form in one_of_each)]
    texts += [make().ptx for make in VARIANTS.values()]
    texts += [module(body, broken) for _, _, body in CASES.values() for broken in (False, True)]
    texts += [tensor_module(body, broken) for _, _, body in TENSOR_CASES.values() for broken in (False, True)]
    folder = pathlib.Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"{number}.ptx").write_text(text)
