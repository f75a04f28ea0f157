package main

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

//go:embed peers/torch_replay.cpp
var peerSource []byte

func output(cmd *exec.Cmd) (string, error) {
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	text, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%.4000s", cmd.Args[0], err, &complaints)
	}
	return strings.TrimSpace(string(text)), nil
}

// buildPeer compiles torch_replay.cpp and returns the program's path. It reuses it if
// the user's cache has it for the same source, PyTorch and toolkit.
func buildPeer(python string) (string, error) {
	// Importing torch takes seconds, and is not needed to find it.
	const locate = `import importlib.metadata as m; d = m.distribution("torch"); print(d.version); print(d.locate_file("torch"))`
	found, err := output(exec.Command(python, "-c", locate))
	if err != nil {
		return "", fmt.Errorf("finding PyTorch: %w", err)
	}
	version, torchDir, _ := strings.Cut(found, "\n")
	args := compilerArguments(torchDir)
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = "bin"
	}
	key := sha256.Sum256(fmt.Append(bytes.Clone(peerSource), version, args))
	program := filepath.Join(cache, "gpumem", fmt.Sprintf("torch_replay-%x", key[:8]))
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	if err := os.MkdirAll(filepath.Dir(program), 0o755); err != nil {
		return "", err
	}
	partial := fmt.Sprint(program, ".", os.Getpid())
	compile := exec.Command("g++", append(args, "-o", partial)...)
	compile.Stdin = bytes.NewReader(peerSource)
	if _, err := output(compile); err != nil {
		return "", fmt.Errorf("building the peers: %w", err)
	}
	return program, os.Rename(partial, program)
}

func compilerArguments(torchDir string) []string {
	toolkit := "/usr/local/cuda"
	if nvcc, err := exec.LookPath("nvcc"); err == nil {
		if nvcc, err = filepath.EvalSymlinks(nvcc); err == nil {
			toolkit = filepath.Dir(filepath.Dir(nvcc))
		}
	}
	toolkit = cmp.Or(os.Getenv("CUDA_HOME"), toolkit)
	// The program must share PyTorch's CUDA runtime, which wheels bring with them.
	runtime := filepath.Join(toolkit, "lib64", "libcudart.so")
	if bundled, _ := filepath.Glob(filepath.Join(torchDir, "..", "nvidia", "*", "lib", "libcudart.so.*")); bundled != nil {
		runtime = bundled[len(bundled)-1]
	}
	torchLib := filepath.Join(torchDir, "lib")
	return []string{
		"-O2", "-std=c++20", "-pthread", "-I", filepath.Join(torchDir, "include"), "-I", filepath.Join(toolkit, "include"),
		"-x", "c++", "-", "-x", "none", "-L", torchLib, "-lc10", "-lc10_cuda", runtime,
		"-Wl,--allow-shlib-undefined", "-Wl,-rpath," + torchLib + ":" + filepath.Dir(runtime),
	}
}
