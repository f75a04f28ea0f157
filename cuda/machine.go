package cuda

import (
	"errors"
	"fmt"
	"os"
	"strings"
)

// OldestVersion is the oldest driver that works, as DriverGetVersion gives it:
// CUDA 12.4, which is driver 550. Older ones cannot describe a kernel's parameters.
const OldestVersion = 12040

// ContextEventsVersion is the oldest driver that has CtxRecordEvent and CtxWaitEvent.
const ContextEventsVersion = 12050

// ErrOldDriver means that the driver is older than [OldestVersion].
var ErrOldDriver = errors.New("cuda: the driver is too old")

// FormatVersion turns 12040 into "12.4".
func FormatVersion(version int) string { return fmt.Sprintf("%d.%d", version/1000, version%1000/10) }

// CheckVersion returns an error that names the oldest driver that works, and
// wraps [ErrOldDriver], if d is older.
func CheckVersion(d Devices) error {
	version, err := d.DriverGetVersion()
	if err != nil {
		return fmt.Errorf("reading the driver's version: %w", err)
	}
	if version < OldestVersion {
		return fmt.Errorf("%w: it is for CUDA %s: update it to %s (driver 550) or later",
			ErrOldDriver, FormatVersion(version), FormatVersion(OldestVersion))
	}
	return nil
}

// SupportedMemOptions returns the options that dev's memory can be created with.
func SupportedMemOptions(d Devices, dev Device) (MemOptions, error) {
	rdma, rdmaErr := d.DeviceGetAttribute(AttrVirtualMemoryRDMASupported, dev)
	export, exportErr := d.DeviceGetAttribute(AttrFileDescriptorSupported, dev)
	return MemOptions{RDMA: rdma != 0, Exportable: export != 0}, errors.Join(rdmaErr, exportErr)
}

// HostMemOptions returns the options for creating pages in host memory near dev. A container can refuse such
// pages whatever the driver's attributes say, so callers should create one as a test.
func HostMemOptions(d Devices, dev Device) (MemOptions, error) {
	// Drivers supported host pages before they had this attribute, so ignore a failure to read it.
	if supported, err := d.DeviceGetAttribute(AttrHostVirtualMemorySupported, dev); err == nil && supported == 0 {
		return MemOptions{}, ErrNotSupported
	}
	node, err := d.DeviceGetAttribute(AttrHostNode, dev)
	return MemOptions{OnHost: true, HostNode: max(node, 0)}, err // a host without NUMA reports -1, but needs node 0
}

// FreeMemory is MemGetInfo, corrected for a device with [AttrIntegrated]. Such a device shares the host's
// memory, and its driver counts the page cache as used, though the host gives that up on demand. If the host's
// available memory cannot be read, FreeMemory returns the driver's figure.
func FreeMemory(d Driver, integrated bool) (free, total int64, err error) {
	free, total, err = d.MemGetInfo()
	if err != nil || !integrated {
		return free, total, err
	}
	if available, err := d.HostMemAvailable(); err == nil {
		free = min(available, total)
	}
	return free, total, nil
}

func (*driver) HostMemAvailable() (int64, error) {
	text, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, ErrNotSupported
	}
	return memAvailable(string(text))
}

func memAvailable(meminfo string) (int64, error) {
	_, line, _ := strings.Cut(meminfo, "MemAvailable:")
	var kibibytes int64
	if _, err := fmt.Sscanf(line, "%d kB", &kibibytes); err != nil {
		return 0, ErrNotSupported
	}
	return kibibytes << 10, nil
}
