"""What the user docs of a tree show: today's, or those of a release."""

import re
import shlex

# A block that begins with a file's name is a file for the other blocks of its page.
_NAMED = re.compile(r"# (\w+\.py)\n")
_FOR_DEVELOPERS = ("architecture.md", "CONTRIBUTING.md", "CHANGELOG.md")


class Manual:
    def __init__(self, root):
        self.root = root
        self.pages = {
            page: page.read_text()
            for where in ("*.md", "docs/**/*.md", "examples/*.md")
            for page in sorted(root.glob(where))
        }

    def name_of(self, page):
        """Such as `guides-rllib`: pages in different folders may have the same file name."""
        return "-".join(page.relative_to(self.root).with_suffix("").parts).removeprefix("docs-")

    def programs(self):
        """By a name, each Python block's source, and the other files that it needs."""
        programs = {}
        for page, text in self.pages.items():
            blocks = re.findall(r"```python\n(.*?)```", text, re.S)
            files = {named[1]: named.string for named in map(_NAMED.match, blocks) if named}
            for number, source in enumerate(blocks, 1):
                if not _NAMED.match(source):
                    programs[f"{self.name_of(page)}-{number}"] = source, files
        return programs

    def set_out(self, name, folder):
        """Writes the files that a program needs, and returns its source."""
        source, files = self.programs()[name]
        for file, text in files.items():
            (folder / file).write_text(text)
        return source

    def command_lines(self):
        text = "".join(self.pages.values()).replace("\\\n", "")
        blocks = "".join(re.findall(r"^```.*?^```", text, re.M | re.S))
        lines = re.findall(r"^envpool-mgr (.*)", blocks, re.M)
        return [shlex.split(line, comments=True) for line in lines]

    def pool_files(self):
        return re.findall(r"```toml(.*?)```", "".join(self.pages.values()), re.S)

    def options(self):
        """The reference's defaults, by the first word of their section and the option's name."""
        listed = {}
        # A release may have the page in another folder.
        text = next(text for page, text in self.pages.items() if page.name == "options.md")
        for section in text.split("\n## ")[1:]:
            for names, defaults in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.M):
                heading = section.split()[0].lower()
                listed |= {(heading, name): defaults for name in re.findall(r"\w+", names)}
        return listed

    def code(self):
        """What is set as code on each page for users, and the source of each example."""
        pages = [text for page, text in self.pages.items() if page.name not in _FOR_DEVELOPERS]
        return [
            *("\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.S)) for text in pages),
            *(file.read_text() for file in self.root.glob("examples/**/*.py")),
        ]
