// Command gpumem inspects snapshots of GPU memory and exercises the allocator.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"runtime/debug"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem/internal/mem/pages"
)

// cli has one field for each command.
type cli struct {
	Version kong.VersionFlag `help:"Print the version."`

	Run      pythonCmd   `cmd:"" passthrough:"" help:"Start a command, such as python or torchrun, with gpumem as the allocator of PyTorch and CuPy."`
	Build    pythonCmd   `cmd:"" passthrough:"" help:"Compile the PyTorch backend ahead of time, for a container with no compiler."`
	Replay   replayCmd   `cmd:"" help:"Run a trace, or the history in a snapshot, through the allocator."`
	Snapshot snapshotCmd `cmd:"" help:"Say why memory ran out or what made the peak, compare two snapshots, or convert one."`
	Doctor   doctorCmd   `cmd:"" help:"Check the driver, the devices and NVML, and run a short self-test. The Python package's command also checks PyTorch."`

	AddStacks addStacksCmd `cmd:"" hidden:"" help:"Give gpumem's snapshot the stacks of PyTorch's. The Python package calls this."`
}

// pythonCmd is a command that the Python package serves before it starts this program.
type pythonCmd struct {
	Arguments []string `arg:"" optional:""`
}

func (*pythonCmd) Run(*console) error {
	return errors.New("this copy of gpumem was installed without Python: for run and build, use the gpumem that pip installs beside PyTorch")
}

// console is where a command prints. Each command has Run(*console) error.
type console struct{ out, err io.Writer }

func main() {
	guardMemory(pages.ContainerRoom(), func(err error) {
		fmt.Fprintln(os.Stderr, "gpumem: error:", err)
		os.Exit(1)
	})
	os.Exit(run(os.Args[1:], os.Stdout, os.Stderr))
}

// run runs one command line and returns its exit status.
func run(args []string, out, err io.Writer) int {
	helped, version := false, "unknown"
	if build, ok := debug.ReadBuildInfo(); ok {
		version = build.Main.Version
	}
	parser := kong.Must(&cli{},
		kong.Name("gpumem"),
		kong.Description("Inspect and exercise GPU memory."),
		kong.Vars{"version": "gpumem " + version},
		kong.KindMapper(reflect.String, kong.MapperFunc(verbatim)),
		kong.Writers(out, err),
		kong.Exit(func(int) { helped = true }),
	)
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, failure := parser.Parse(args)
	if helped {
		return 0
	}
	if failure == nil {
		failure = command.Run(&console{out, err})
	}
	if failure != nil {
		parser.Errorf("%s", failure)
		return 1
	}
	return 0
}

// verbatim takes a string as it is. kong's own way replaces the bytes of a file's name that are not UTF-8.
func verbatim(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("string")
	target.SetString(token.String())
	return err
}
