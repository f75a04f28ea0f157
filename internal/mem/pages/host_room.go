package pages

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/cuda"
	"github.com/gpumem/gpumem/internal/fault"
)

// AdmitOnHost fails if the host has no room to pin size more bytes. We must check first, because
// Linux would grant the memory anyway, and then kill a process when the memory is touched.
func AdmitOnHost(driver cuda.Driver, size int64) error {
	room := ContainerRoom()
	if available, err := driver.HostMemAvailable(); err == nil {
		room = min(room, available)
	}
	if size > room {
		return fmt.Errorf("%w: the host has room for %d bytes, and %d more are needed", fault.ErrOutOfMemory, room, size)
	}
	return nil
}

// ContainerRoom returns how many more bytes of host memory the process's container allows, or
// math.MaxInt64 if it has no limit.
func ContainerRoom() int64 { return containerRoom(os.DirFS("/")) }

// containerRoom returns how much more memory the process's cgroup (version 2) and its ancestors
// allow. The kernel evicts cached files on demand, so they count as room.
func containerRoom(root fs.FS) int64 {
	after := func(file, key string) string {
		text, _ := fs.ReadFile(root, file) // a file that is not there sets no bound
		_, rest, _ := strings.Cut("\n"+string(text), "\n"+key)
		value, _, _ := strings.Cut(rest, "\n")
		return value
	}
	room := int64(math.MaxInt64)
	for group := path.Clean("/" + after("proc/self/cgroup", "0::")); ; group = path.Dir(group) {
		number := func(file, key string) int64 {
			n, _ := strconv.ParseInt(after(path.Join("sys/fs/cgroup", group, file), key), 10, 64)
			return n
		}
		if limit := number("memory.max", ""); limit > 0 { // "max", which means no limit, parses as 0
			files := number("memory.stat", "active_file ") + number("memory.stat", "inactive_file ")
			room = min(room, limit-number("memory.current", "")+files)
		}
		if group == "/" {
			return room
		}
	}
}
