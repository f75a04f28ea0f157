package cuda

import (
	"sync"

	"github.com/ebitengine/purego"
	"go.uber.org/atomic"
)

// A process can make only so many callbacks, and never frees one. So all user
// objects share one, and C holds a number that stands for the Go function.
var (
	destructors    sync.Map
	lastDestructor atomic.Uintptr
	runDestructor  = sync.OnceValue(func() uintptr {
		return purego.NewCallback(func(number uintptr) uintptr {
			if destroy, ok := destructors.LoadAndDelete(number); ok {
				destroy.(func())()
			}
			return 0
		})
	})
)

func (d *driver) UserObjectCreate(destroy func()) (UserObject, error) {
	if destroy == nil {
		return 0, ErrInvalidValue
	}
	number := lastDestructor.Inc()
	destructors.Store(number, destroy)
	o, err := get[UserObject](d.cu.UserObjectCreate, number, runDestructor(), 1, noDestructorSync)
	if err != nil {
		destructors.Delete(number)
	}
	return o, err
}

func (d *driver) UserObjectRelease(o UserObject) error {
	return call(d.cu.UserObjectRelease, uintptr(o), 1)
}

func (d *driver) GraphRetainUserObject(g Graph, o UserObject) error {
	return call(d.cu.GraphRetainUserObject, uintptr(g), uintptr(o), 1, moveUserObject)
}
