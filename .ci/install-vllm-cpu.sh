#!/usr/bin/env bash
# Installs vLLM for an x86 CPU into a virtual environment, so that the tests run the real engine.
# Its wheels have CUDA kernels only, so the CPU ones are compiled from its source package.
#
#   .ci/install-vllm-cpu.sh VENV [CACHE]
#
# The compile takes some minutes and needs g++. CACHE keeps its result, for this script and Python.
set -euo pipefail

vllm=0.36.0 torch=2.14.0
python=$(realpath -s "$1")/bin/python
key=$({ cat "$0"; "$python" --version; } | sha256sum | cut -c1-16)
cache=$(realpath -m "${2:-${XDG_CACHE_HOME:-$HOME/.cache}/prefray-ci}")/vllm-$vllm-$key
path_of() { "$python" -c "import sysconfig; print(sysconfig.get_path('$1'))"; }
packages=$(path_of purelib)

build() {
  local source=$PWD/vllm-$vllm
  # pip runs a source package's setup even to download it.
  "$python" -m pip install -q "torch==$torch" setuptools==78.1.1 setuptools-scm setuptools-rust \
    wheel jinja2 regex
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm \
    "$python" -m pip download -q --no-deps --no-binary vllm --no-build-isolation "vllm==$vllm"
  tar xzf "vllm-$vllm.tar.gz" "vllm-$vllm/csrc" "vllm-$vllm/requirements"
  "$python" "$source/csrc/cpu/generate_cpu_attn_dispatch.py"
  # oneDNN would have to be fetched and built. Without its operators vLLM uses torch's.
  sed -i '/Helper function to release oneDNN handlers/,/^#endif/{/^#endif/!d}' \
    "$source/csrc/cpu/torch_bindings.cpp"

  local flags=(
    -std=c++20 -O1 -w -fPIC -fopenmp -mf16c -mavx2
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2
    -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3
    -I"$source/csrc/cpu" -I"$source/csrc" -I"$(path_of include)"
    -I"$packages/torch/include" -I"$packages/torch/include/torch/csrc/api/include"
  )
  local units=(
    torch_bindings cpu_attn block_table input_batch sgl-kernels/fla cpu_fused_moe utils
    spec_decode_utils cpu_isa mamba_cpu sampling_kernels topk_topp_exact fp8_quant activation
    layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu
  )
  echo '#include <torch/all.h>' >common.h # Parsed once, since it is most of each unit.
  g++ "${flags[@]}" -x c++-header common.h
  printf '%s\n' "${units[@]}" |
    xargs -P "$(nproc)" -I@ g++ "${flags[@]}" -include common.h -c "$source/csrc/cpu/@.cpp"
  mkdir result
  g++ -shared -fopenmp ./*.o -L"$packages/torch/lib" -lc10 -ltorch -ltorch_cpu -o result/kernels.so
  cp "$source/requirements/common.txt" result/
}

if [[ ! -d $cache ]]; then
  mkdir -p "$(dirname "$cache")"
  work=$(mktemp -d "$cache.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  (cd "$work"; build)
  mv -T "$work/result" "$cache" # The cache is whole or absent.
fi

"$python" -m pip install -q "torch==$torch" torchvision==0.29.0 numba==0.65.0 -r "$cache/common.txt"
"$python" -m pip install -q --no-deps --only-binary vllm "vllm==$vllm"
find "$packages/vllm" -name '*.so' -delete
for name in _C _C_AVX512 _C_AVX2; do # vLLM picks one by the processor.
  cp "$cache/kernels.so" "$packages/vllm/$name.abi3.so"
done
# Let x86 take the model runner that vLLM has for Arm, which needs no Triton.
sed -i -e 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/' \
  -e 's/\(return not HAS_TRITON\) and cls.get_cpu_architecture() != CpuArchEnum.X86/\1/' \
  "$packages/vllm/platforms/cpu.py"
