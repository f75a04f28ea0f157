package sim

import (
	"crypto/rand"

	"github.com/gpumem/gpumem/cuda"
)

func (d *Driver) canExport() bool {
	return hasDescriptors && !d.config.NoVirtualMemory && !d.config.NoExport
}

func (d *Driver) memory(h cuda.MemHandle) (*physical, error) {
	return lookUp(d.pages, h, cuda.ErrInvalidValue)
}

// MemGetAllocationPropertiesFromHandle implements [cuda.VirtualMemory].
func (d *Driver) MemGetAllocationPropertiesFromHandle(h cuda.MemHandle) (cuda.MemOptions, error) {
	return getFrom(d, "MemGetAllocationPropertiesFromHandle", d.memory, h, func(p *physical) (cuda.MemOptions, error) {
		return p.options, nil
	})
}

// MemExportToShareableHandle implements [cuda.VirtualMemory]. The descriptor is
// real, and can be duplicated or sent over a socket. Unlike a GPU's it does not
// keep the memory, and only this simulator can import it.
func (d *Driver) MemExportToShareableHandle(h cuda.MemHandle) (int, error) {
	return getFrom(d, "MemExportToShareableHandle", d.memory, h, func(p *physical) (int, error) {
		if !p.options.Exportable {
			return 0, cuda.ErrInvalidValue
		}
		if p.token == "" {
			p.token = rand.Text()
			d.exported[p.token] = p
		}
		fd, err := descriptorWith(p.token)
		if err != nil {
			return 0, errOperatingSystem
		}
		return fd, nil
	})
}

// MemImportFromShareableHandle implements [cuda.VirtualMemory].
func (d *Driver) MemImportFromShareableHandle(fd int) (cuda.MemHandle, error) {
	return get(d, "MemImportFromShareableHandle", func() (cuda.MemHandle, error) {
		p, err := lookUp(d.exported, textOf(fd), cuda.ErrInvalidValue)
		if err != nil {
			return 0, err
		}
		h := cuda.MemHandle(d.newHandle())
		d.pages[h] = p
		p.holders++
		return h, nil
	})
}
