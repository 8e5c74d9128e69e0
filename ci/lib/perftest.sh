# shellcheck shell=bash
# Running many short programs in a guest.

# speed_up_guest DEVICE: programs start twice as fast when the emulator can reuse its translations,
# and when libibverbs loads one provider, not all.
speed_up_guest() {
  echo 0 >/proc/sys/kernel/randomize_va_space
  mount -t tmpfs none /etc/libibverbs.d
  echo "driver $1" >"/etc/libibverbs.d/$1.driver"
}
