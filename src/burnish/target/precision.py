"""The precisions that products may have, and the CPUs that have an instruction for bfloat16."""

from dataclasses import replace

from burnish.errors import OptionError, suggest
from burnish.target.description import BF16_FEATURES, Target, without_version
from burnish.target.host import HOST_TRIPLE, this_cpu

PRECISIONS = ("float32", "bf16")

_BF16_CPUS = """
    cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5
    cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725 cortex-x2 cortex-x3 cortex-x4 cortex-x925
    neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 ampere1 ampere1a ampere1b apple-m2 apple-m3 apple-m4
"""


def at_precision(target: Target, precision: str) -> Target:
    """Add the feature that `precision` needs. Only a library that uses it should require it of a machine."""
    if precision not in PRECISIONS:
        raise OptionError(f"there is no precision {precision!r}", fix=suggest(str(precision), PRECISIONS))
    target = replace(target, variants=tuple(at_precision(each, precision) for each in target.variants))
    feature = BF16_FEATURES.get(target.architecture, "bf16")
    if precision == "float32" or feature in target.features:
        return target
    has_feature = target.cpu in _BF16_CPUS.split()
    if without_version(target.triple) == HOST_TRIPLE and target.cpu == (host := this_cpu()).cpu != "generic":
        has_feature = feature in host.features
    has_feature = has_feature or "amx-bf16" in target.features  # no CPU has that without avx512bf16
    if not has_feature or not {"avx512bw", "neon"} & {*target.features}:
        cause = f"the precision bf16 needs the CPU feature {feature}, which {target.name}/{target.cpu} lacks"
        raise OptionError(cause, fix="use float32, or compile for a CPU that has it, such as zen4 or graviton3")
    return replace(target, features=(*target.features, feature))
