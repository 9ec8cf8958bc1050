# shellcheck shell=bash
# Decides which NVIDIA cards to build for. To be sourced after bootstrap.sh.

readonly SUPPORTED_CAPABILITIES=(8.6 8.9 9.0 12.0)
readonly OLDEST_DRIVER=580 # that runs CUDA 13

is_supported() { [[ " ${SUPPORTED_CAPABILITIES[*]} " == *" $1 "* ]]; }

# query_cards FIELDS: prints a line for each card. WSL keeps nvidia-smi outside PATH.
query_cards() {
  PATH=$PATH:/usr/lib/wsl/lib nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null
}

# Prints the compute capability of each usable card, and says why any other is left out.
usable_cards() {
  local cards driver name capability used=''
  # An old driver does not know compute_cap.
  cards=$(query_cards driver_version,name,compute_cap) || cards=$(query_cards driver_version,name) || {
    [[ ! -e /proc/driver/nvidia/version ]] || say "an NVIDIA driver is loaded, but nvidia-smi reports no card: running on the CPU"
    return 0
  }
  while IFS=, read -r driver name capability; do
    [[ $driver =~ ^[0-9]+\. ]] || continue
    capability=${capability# }
    if [[ $capability ]] && ! is_supported "$capability"; then
      say "not using the${name}: its compute capability is $capability, not one of ${SUPPORTED_CAPABILITIES[*]}"
    elif ((${driver%%.*} < OLDEST_DRIVER)); then
      say "not using the${name}: its driver is $driver, and CUDA 13 needs $OLDEST_DRIVER or later"
    else
      echo "$capability"
      used=yes
    fi
  done <<<"$cards"
  [[ $used ]] || say "no card can be used, so everything runs on the CPU"
}

# cuda_architectures CAPABILITY...: prints them as a value of CMAKE_CUDA_ARCHITECTURES.
cuda_architectures() {
  local capability
  for capability; do
    is_supported "$capability" || die "there are no kernels for '$capability': choose from ${SUPPORTED_CAPABILITIES[*]}"
  done
  printf '%s-real\n' "${@/./}" | sed 's/^90-/90a-/' | sort -nu | paste -sd ';'
}
