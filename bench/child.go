package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os/exec"
)

// child is a running process that answers each request with one line.
type child struct {
	cmd        *exec.Cmd
	requests   io.WriteCloser
	answers    *bufio.Reader
	complaints bytes.Buffer
}

func startChild(cmd *exec.Cmd) (*child, error) {
	c := &child{cmd: cmd}
	cmd.Stderr = &c.complaints
	requests, inErr := cmd.StdinPipe()
	answers, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	c.requests, c.answers = requests, bufio.NewReader(answers)
	return c, cmd.Start()
}

// ask sends a request and waits for its answer. After an error, stop gives the cause.
func (c *child) ask(request string) (string, error) {
	if _, err := io.WriteString(c.requests, request); err != nil {
		return "", err
	}
	return c.answers.ReadString('\n')
}

// stop ends the child's input, and waits for it to exit.
func (c *child) stop() error {
	_ = c.requests.Close() // Wait reports whatever went wrong
	if err := c.cmd.Wait(); err != nil {
		return fmt.Errorf("%w\n%.4000s", err, &c.complaints)
	}
	return nil
}
