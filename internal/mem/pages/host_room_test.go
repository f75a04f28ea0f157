package pages

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestContainerRoom(t *testing.T) {
	const stat = "anon 5\ninactive_file 20\nactive_file 10\n"
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"no cgroups": {nil, math.MaxInt64},
		"no limit":   {map[string]string{"memory.max": "max\n", "memory.current": "100\n"}, math.MaxInt64},
		"its own":    {map[string]string{"job/step/memory.max": "1000\n", "job/step/memory.current": "400\n", "job/step/memory.stat": stat}, 630},
		"a parent's": {map[string]string{"job/step/memory.max": "1000\n", "job/memory.max": "900\n", "job/memory.current": "800\n"}, 100},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte("1:cpu:/other\n0::/job/step\n")}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := containerRoom(root); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
