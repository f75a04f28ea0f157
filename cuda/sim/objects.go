package sim

import (
	"slices"

	"github.com/gpumem/gpumem/cuda"
)

type userObject struct {
	handle     cuda.UserObject
	references int
	destroy    func()
	launches   clock // those that have let go of it
}

// retain adds a reference to each object, and returns a list to release them by.
func retain(objects []*userObject) []*userObject {
	for _, o := range objects {
		o.references++
	}
	return slices.Clone(objects)
}

// release drops a reference to each object, which the work in finished held. A
// destructor tells the host that all such work is done.
func (d *Driver) release(objects []*userObject, finished clock) {
	for _, o := range objects {
		o.launches = o.launches.join(finished)
		if o.references--; o.references == 0 {
			delete(d.objects, o.handle)
			d.observe(o.launches)
			o.destroy()
		}
	}
}

func (g *graph) allObjects() []*userObject {
	objects := slices.Clone(g.objects)
	for _, n := range g.nodes {
		if n.child != nil {
			objects = append(objects, n.child.allObjects()...)
		}
	}
	return objects
}

func (d *Driver) object(handle cuda.UserObject) (*userObject, error) {
	return lookUp(d.objects, handle, cuda.ErrInvalidValue)
}

// UserObjectCreate implements [cuda.UserObjects]. destroy runs with the driver
// locked, inside the call that drops the last reference or runs the last launch.
func (d *Driver) UserObjectCreate(destroy func()) (cuda.UserObject, error) {
	return get(d, "UserObjectCreate", func() (cuda.UserObject, error) {
		if destroy == nil {
			return 0, cuda.ErrInvalidValue
		}
		o := &userObject{handle: cuda.UserObject(d.newHandle()), references: 1, destroy: destroy}
		d.objects[o.handle] = o
		return o.handle, nil
	})
}

// UserObjectRelease implements [cuda.UserObjects].
func (d *Driver) UserObjectRelease(handle cuda.UserObject) error {
	return doTo(d, "UserObjectRelease", d.object, handle, func(o *userObject) error {
		d.release([]*userObject{o}, nil)
		return nil
	})
}

// GraphRetainUserObject implements [cuda.UserObjects].
func (d *Driver) GraphRetainUserObject(handle cuda.Graph, object cuda.UserObject) error {
	return doTo(d, "GraphRetainUserObject", d.graph, handle, func(g *graph) error {
		o, err := d.object(object)
		if err == nil {
			g.objects = append(g.objects, o)
		}
		return err
	})
}
