package release

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"text/template"
)

// WriteDeb writes hostd's Debian package.
func (in Inputs) WriteDeb(out io.Writer) error {
	if err := in.checkVersion(); err != nil {
		return err
	}
	host, err := in.hostTree("/usr")
	if err != nil {
		return err
	}
	data := host.under("usr")
	data["etc/vmpool/hostd.yaml"] = embedded("systemd/hostd.yaml", modeData)
	control, err := in.controlTree(data)
	if err != nil {
		return err
	}
	var controlArchive, dataArchive bytes.Buffer
	if err := control.writeTarGz(&controlArchive); err != nil {
		return err
	}
	if err := data.writeTarGz(&dataArchive); err != nil {
		return err
	}

	// A package is an ar archive of these three members, in this order: see deb(5).
	if _, err := io.WriteString(out, "!<arch>\n"); err != nil {
		return err
	}
	for _, member := range []struct {
		name    string
		content []byte
	}{{"debian-binary", []byte("2.0\n")}, {"control.tar.gz", controlArchive.Bytes()}, {"data.tar.gz", dataArchive.Bytes()}} {
		size := len(member.content)
		padding := strings.Repeat("\n", size%2)
		if _, err := fmt.Fprintf(out, "%-16s%-12d%-6d%-6d%-8s%-10d`\n%s%s", member.name, builtAt.Unix(), 0, 0, "100644", size, member.content, padding); err != nil {
			return err
		}
	}
	return nil
}

func (in Inputs) controlTree(data tree) (tree, error) {
	arch, err := architecture(in.Hostd)
	if err != nil {
		return nil, err
	}
	size, err := data.size()
	if err != nil {
		return nil, err
	}
	fields, err := template.New("control").Parse(string(embedded("debian/control", modeData).text))
	if err != nil {
		return nil, err
	}
	var control bytes.Buffer
	err = fields.Execute(&control, struct {
		Version, Architecture string
		KiB                   int64
	}{
		// To dpkg a tilde, not a hyphen, marks what comes before a release.
		Version: strings.ReplaceAll(in.Version, "-", "~"), Architecture: arch, KiB: size>>10 + 1,
	})
	return tree{
		"control":   {text: control.Bytes(), mode: modeData},
		"conffiles": embedded("debian/conffiles", modeData),
		"postinst":  embedded("debian/postinst", modeProgram),
		"prerm":     embedded("debian/prerm", modeProgram),
		"postrm":    embedded("debian/postrm", modeProgram),
	}, err
}
