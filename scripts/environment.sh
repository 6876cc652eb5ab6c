# Sourced by the other scripts. `prepare [EXTRA...]` makes .venv if it is missing, installs genloop
# there for this machine, and puts it on PATH. It does nothing more until pyproject.toml changes.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

fail() {
  echo "genloop: $*" >&2
  exit 1
}

# The bundled server needs NumPy 1, which has no wheels past Python 3.12.
find_python() {
  for python in ${PYTHON:-python3 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  fail "Python 3.11 or 3.12 is needed. Install one, or set PYTHON to its path."
}

# `extra_for DRIVER CAPABILITY`, such as `extra_for 580.65.06 8.6`, prints the extra that suits.
# CUDA 13 needs driver 580, and CUDA 12 driver 525. genloop/device/capability.py says which GPUs
# each extra's ONNX Runtime has kernels for.
extra_for() {
  local driver=${1%%.*} capability=${2/./}
  if ! [[ $driver =~ ^[0-9]+$ && $capability =~ ^[0-9]+$ ]]; then
    echo cpu
  elif ((driver < 525 || capability < 60)); then
    echo cpu
  elif ((driver >= 580)) && [[ $capability =~ ^(75|80|86|89|90|120)$ ]]; then
    echo cuda13
  else
    echo cuda12
  fi
}

# Prints the first GPU's driver version and compute capability, or nothing.
first_gpu() {
  local gpus
  gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null) || return 0
  echo "${gpus%%$'\n'*}" | tr -d ,
}

# Several times faster than pip. It does not read pip's settings, so it is given pip's index.
install_with_uv() {
  local index
  index=${PIP_INDEX_URL:-$("$venv/bin/python" -m pip config get global.index-url 2>/dev/null)} || true
  "$venv/bin/python" -m pip install -qq uv >&2 &&
    env ${index:+UV_DEFAULT_INDEX="$index"} "$venv/bin/uv" pip install --python "$venv/bin/python" -e "$1" 2>&1 |
    grep --line-buffered -v '^ [+-] ' >&2
}

prepare() {
  local driver capability runtime extras stamp python
  read -r driver capability <<<"$(first_gpu)"
  runtime=$(extra_for "$driver" "$capability")
  extras=$(IFS=,; echo "server,openai,audio,$runtime${*:+,$*}")
  # The stamp is written last, so an interrupted install is taken up again.
  stamp=$venv/.installed-$extras-$({ echo "$root"; cat "$root/pyproject.toml"; } | cksum | cut -d' ' -f1)
  if [[ ! -e $stamp ]]; then
    if ! "$venv/bin/python" -m pip --version &>/dev/null; then
      python=$(find_python) || exit
      echo "Making $venv" >&2
      "$python" -m venv "$venv" >&2 || fail "$python cannot make $venv. On Debian, install python3-venv."
    fi
    if [[ -e $venv/.runtime && $(<"$venv/.runtime") != "$runtime" ]]; then
      # These overwrite each other's files, so none can stay.
      rm -f "$venv"/.installed-*
      "$venv/bin/python" -m pip uninstall -qq -y onnxruntime onnxruntime-gpu cupy-cuda12x cupy-cuda13x >&2
    fi
    echo "$runtime" >"$venv/.runtime"
    if [[ $driver && $runtime != cuda13 ]]; then
      echo "Taking the $runtime extra: cuda13 does not run on driver $driver with compute capability $capability. See docs/serving.md." >&2
    fi
    echo "Installing genloop[$extras] into $venv" >&2
    # The dev extra goes through pip, whose settings decide which build of torch is taken.
    { (($# == 0)) && install_with_uv "$root[$extras]"; } ||
      "$venv/bin/python" -m pip install --no-compile -q -e "$root[$extras]" >&2 ||
      fail "The install failed; pip's reason is above."
    touch "$stamp"
  fi
  # Nothing is compiled at install, so without bytecode every start would compile its imports.
  unset PYTHONDONTWRITEBYTECODE
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
