package main

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"

	"github.com/gpumem/gpumem/alloc"
)

// timeImport imports a buffer from a second bench process, since CUDA does not let
// a process import its own.
func (b *bench) timeImport(r *rig) error {
	if b.Driver == "sim" {
		return nil // no other process can reach the simulated device
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return r.importFrom(exec.Command(self, "--exporter"))
}

func (r *rig) importFrom(cmd *exec.Cmd) (err error) {
	exporter, err := startChild(cmd)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, exporter.stop()) }()
	answer, err := exporter.ask("")
	if err != nil {
		return err
	}
	var export alloc.Export
	err = json.Unmarshal([]byte(answer), &export)
	for i := 0; i < 11 && err == nil; i++ {
		var imported *alloc.Import
		if err = r.time("`Import` of 64 MiB", func() (err error) { imported, err = r.Import(export); return err }); err == nil {
			err = r.time("`Import.Close`", imported.Close)
		}
	}
	return err
}

// export is the second process: it prints an export, and keeps the buffer until its input ends.
func (b *bench) export(input io.Reader) error {
	return withRig(b.config(), func(r *rig) error {
		pool, err := r.NewPool("shared", alloc.PlainSegments())
		if err != nil {
			return err
		}
		buffer, err := pool.Alloc(r.s, 64*mib)
		if err != nil {
			return err
		}
		export, err := buffer.Export()
		if err != nil {
			return err
		}
		if err := json.NewEncoder(b.out).Encode(export); err != nil {
			return err
		}
		return errorOf(io.Copy(io.Discard, input))
	})
}
