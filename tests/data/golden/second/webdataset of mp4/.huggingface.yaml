# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": "part-*",
   "description": "Extraction c04178e7f324"
  }
 ]
}