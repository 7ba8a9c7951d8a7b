from .cli import app

app(prog_name="moe-fp8")
