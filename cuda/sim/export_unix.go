//go:build unix

package sim

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

const hasDescriptors = true

// descriptorWith returns the descriptor of a file that has no name and holds text.
func descriptorWith(text string) (int, error) {
	file, err := os.CreateTemp("", "gpumem-sim-")
	if err != nil {
		return 0, err
	}
	defer file.Close() //nolint:errcheck // the duplicate keeps it open
	_, err = file.WriteString(text)
	if err := errors.Join(err, os.Remove(file.Name())); err != nil {
		return 0, err
	}
	return unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
}

// textOf returns the start of fd's file, or "" if it cannot be read.
func textOf(fd int) string {
	var text [64]byte
	n, _ := unix.Pread(fd, text[:], 0)
	return string(text[:max(n, 0)])
}
