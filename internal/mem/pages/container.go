package pages

import "os"

// ContainerRoom returns how much more of the host's memory the process's container allows, or math.MaxInt64.
func ContainerRoom() int64 { return containerRoom(os.DirFS("/")) }
