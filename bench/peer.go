package main

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

// peer is one way to run torch_replay.cpp. Its process starts at the first request
// and serves the later ones too, since starting CUDA takes longer than most replays.
type peer struct {
	name, argument, settings string
	process                  *child
}

// torchModes is how many of replayPeers are PyTorch's. They come first, and only they have graph pools.
const torchModes = 2

func replayPeers() []*peer {
	return []*peer{
		{name: "PyTorch default"},
		{name: "PyTorch expandable", settings: "expandable_segments:True"},
		{name: "cuMemAllocAsync", argument: "async"},
	}
}

// ask returns the peer's answer, which is names and numbers in turn. If the peers
// do not run, or this one fails, there are no figures and the rest of the run goes on.
func (b *bench) ask(p *peer, request string) figures {
	if b.PeerProgram == "" {
		return nil
	}
	answer, err := p.ask(b.PeerProgram, request)
	if err != nil {
		b.fail(p.name, err)
		b.stop(p)
	}
	return answer
}

func (p *peer) ask(program, request string) (figures, error) {
	if p.process == nil {
		cmd := exec.Command(program, p.argument)
		cmd.Env = append(os.Environ(), "PYTORCH_CUDA_ALLOC_CONF="+p.settings, "PYTORCH_ALLOC_CONF="+p.settings)
		process, err := startChild(cmd)
		if err != nil {
			return nil, err
		}
		p.process = process
	}
	answer, err := p.process.ask(request)
	if err != nil {
		return nil, err
	}
	found := figures{}
	for words := strings.Fields(answer); len(words) > 1; words = words[2:] {
		if found[words[0]], err = strconv.ParseFloat(words[1], 64); err != nil {
			return nil, fmt.Errorf("it printed %q", answer)
		}
	}
	return found, nil
}

// stop ends the process of each peer that has one.
func (b *bench) stop(peers ...*peer) {
	for _, p := range peers {
		if p.process != nil {
			b.fail(p.name, p.process.stop())
			p.process = nil
		}
	}
}
