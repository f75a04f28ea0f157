package blocks

import "golang.org/x/sys/unix"

// It is only advice, which a kernel may lack.
func preferHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
