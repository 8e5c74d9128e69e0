# shellcheck shell=bash
# No function of rdma-core may meet one of the embedded device's objects.

# These take no verbs object, so the system's own versions keep working.
LEFT_TO_SYSTEM=(
  __ioctl_final_num_attrs _mlx5dv_get_export_sizes 'ibv_copy_.*_(from|to)_kern' 'ibv_dmabuf_heap_.*'
  ibv_{event_type,node_type,port_state,wc_status,wr_opcode}_str ibv_get_{fw_ver,sysfs_path}
  ibv_rate_to_{mbps,mult} ibv_read_sysfs_file ibv_register_driver {mbps,mult}_to_ibv_rate rdma_event_str
  verbs_allow_disassociate_destroy 'verbs_register_driver_[0-9]+'
)

exported() {
  nm -D --defined-only "$@" | awk 'NF == 3 && $2 != "A" { sub(/@.*/, "", $3); print $3 }' | sort -u
}

# replaces_exports_of FOLDER: of the two main libraries there, and of the providers, which have such a
# link if they export anything.
replaces_exports_of() {
  local theirs missing
  mapfile -t theirs < <(realpath "$1"/libibverbs/lib*-rdmav*.so | grep -v -e -rdmav)
  theirs+=("$1"/lib{ibverbs,rdmacm}.so.1)
  exported "${theirs[@]}" >"$CI_SCRATCH/exports"
  [[ $(grep -cxE 'ibv_open_device|rdma_connect|mlx5dv_query_device' "$CI_SCRATCH/exports") == 3 ]]
  missing=$(exported "$BIN/librdma_preload.so" | comm -23 "$CI_SCRATCH/exports" -)
  ! grep -vxEf <(printf '%s\n' "${LEFT_TO_SYSTEM[@]}") <<<"$missing"
}
