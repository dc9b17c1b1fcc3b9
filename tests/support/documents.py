"""Writes one small manual in each format, with libraries other than those that read it."""

import docx
from fpdf import FPDF

SECTIONS = {
    "Tank": "The tank holds four litres of water.",
    "Lamp": "The lamp runs for sixteen hours a day.",
}


def write_markdown(path, title="Garden"):
    path.write_text(f"# {title}\n\n" + "".join(f"## {name}\n\n{text}\n\n" for name, text in SECTIONS.items()))


def write_html(path, title="Garden"):
    body = "".join(f"<h2>{name}<a class=headerlink>¶</a></h2><p>{text}" for name, text in SECTIONS.items())
    path.write_text(f"<title>{title}</title><style>p {{}}</style><nav>Home</nav><script>x = 1</script>{body}")


def write_docx(path, title="Garden"):
    document = docx.Document()
    document.add_heading(title, 0)
    for name, text in SECTIONS.items():
        document.add_heading(name, 1)
        document.add_paragraph(text)
    document.save(path)


def write_pdf(path, title="Garden", pages=SECTIONS, password=None):
    pdf = FPDF()
    pdf.set_title(title)
    pdf.set_font("helvetica")
    for name, text in pages.items():
        pdf.add_page()
        pdf.start_section(name)
        pdf.multi_cell(40, text=text)
    if password:
        pdf.set_encryption(password, password)
    pdf.output(path)
