#!/usr/bin/env bash
# Makes disk.qcow2 in the current directory: Debian with GRUB for BIOS and UEFI, cloud-init and sshd.
# It mounts no disk. The arguments are the suite and a line for sources.list.
set -euo pipefail
suite=$1 source=$2 uuid=6d2f0f0e-5c1b-4a57-9a39-0d15c0d15c02
trap 'rm -rf --one-file-system root esp.img disk.raw' EXIT

# The generic kernel has the drivers of the Windows profile. Most of its others only make the image large.
set -f
modules=/lib/modules/*/kernel
unwanted=(/usr/share/{doc,man,info,locale}/* "$modules/sound/*" "$modules/net/*" "$modules/drivers/*")
wanted=()
for driver in virtio/* ata/* scsi/{scsi_,sd_,sr_}* cdrom/* block/virtio* net/virtio* net/net_failover* net/ethernet/intel/e1000e/* \
	char/hw_random/* acpi/button* input/evdev*; do
	wanted+=("$modules/drivers/$driver")
done
wanted+=("$modules/net/core/*")
options=()
for path in "${unwanted[@]}"; do options+=(--dpkgopt="path-exclude=$path"); done
for path in "${wanted[@]}"; do options+=(--dpkgopt="path-include=$path"); done
while read -r line; do options+=(--aptopt="$line"); done < <(apt-config dump | grep -E '^Acquire::https?::Proxy' || true)

set +f
mmdebstrap --quiet --mode=root --variant=apt "${options[@]}" \
	--include=linux-image-amd64,tiny-initramfs,systemd-sysv,udev,dbus,cloud-init,cloud-guest-utils,openssh-server,busybox,grub-pc-bin,grub-efi-amd64-bin \
	"$suite" root "$source"

cat >root/etc/fstab <<'END'
LABEL=root / ext4 defaults,discard 0 0
END
cat >root/etc/systemd/network/dhcp.network <<'END'
[Match]
Type=ether
[Network]
DHCP=ipv4
LinkLocalAddressing=no
[DHCPv4]
UseMTU=yes
UseDomains=yes
END
# Under emulation every module of cloud-init and every host key takes a noticeable time.
cat >root/etc/cloud/cloud.cfg.d/90-small.cfg <<'END'
datasource_list: [NoCloud]
network: {config: disabled}
ssh_genkeytypes: [ed25519]
no_ssh_fingerprints: true
cloud_init_modules: [write-files, growpart, resizefs, set_hostname, users-groups, ssh]
cloud_config_modules: []
cloud_final_modules: [final-message]
END
rm -f root/etc/ssh/ssh_host_* root/etc/{hostname,resolv.conf}
: >root/etc/machine-id
systemctl() { chroot root systemctl --quiet "$@"; }
systemctl enable systemd-networkd
systemctl mask cloud-config.service cloud-final.service networking.service {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer \
	e2scrub_reap.service getty-static.service getty@tty1.service

# An initrd with only what finds the disk, under either profile.
kernel=$(basename root/lib/modules/*)
mount -t proc proc root/proc
status=0
chroot root mktirfs -m no -o /boot/initrd --include-modules=virtio_pci,virtio_blk,ahci,sd_mod,crc32c_generic,ext4 "$kernel" || status=$?
umount root/proc
[ "$status" = 0 ]
rm -f root/boot/initrd.img* root/var/cache/apt/archives/*.deb
cat >root/boot/grub.cfg <<END
serial
terminal_output serial
search --label root --set root
linux /boot/vmlinuz-$kernel root=UUID=$uuid rw console=ttyS0 quiet mitigations=off cryptomgr.notests no_timer_check
initrd /boot/initrd
boot
END
grub() { chroot root grub-mkimage --config=/boot/grub.cfg --prefix=/boot "$@" part_msdos ext2 search linux serial terminal boot; }
grub --format=i386-pc --output=/boot/core.img biosdisk
grub --format=x86_64-efi --output=/boot/bootx64.efi

truncate --size=15M esp.img
mformat -i esp.img ::
mmd -i esp.img ::EFI ::EFI/BOOT
mcopy -i esp.img root/boot/bootx64.efi ::EFI/BOOT/BOOTX64.EFI

truncate --size=768M disk.raw
sfdisk --quiet disk.raw <<'END'
label: dos
start=1MiB, size=15MiB, type=ef
start=16MiB, type=83, bootable
END
# As they come, GRUB's boot sector loads its core from the sectors that follow.
dd status=none conv=notrunc of=disk.raw if=root/usr/lib/grub/i386-pc/boot.img bs=440 count=1
dd status=none conv=notrunc of=disk.raw if=root/boot/core.img bs=512 seek=1
dd status=none conv=notrunc of=disk.raw if=esp.img bs=1M seek=1
rm -r root/usr/lib/grub root/var/lib/apt/lists/*
mkfs.ext4 -q -F -L root -U "$uuid" -d root -E offset=$((16 << 20)) disk.raw 752M
qemu-img convert -f raw -O qcow2 -c -o compression_type=zstd disk.raw disk.qcow2
